"""Which groups make up a batch, with random lengths and verdicts."""

from random import Random

import pytest

from tp.inference.letters import Demand, Offer, StreamPlan
from tp.inference.quota import Quota


def simulate(plan, lengths, useful, steps=10**6):
    """Each group takes its length in ticks. Returns each batch, and the version with which each group began."""
    quota, left, began, batches = Quota(plan), {}, {}, []
    offers = [Offer(number, 0, [None]) for number in range(len(lengths))]

    def admit(version):
        for offer in quota.admit():
            left[offer.number], began[offer.number] = lengths[offer.number], version

    while len(batches) < steps and sum(len(one.groups) + len(one.rejected) for one in batches) < len(lengths):
        version = len(batches)
        quota.demand(Demand(stream=0, plan=None, offers=offers, version=version, batches_left=steps - version))
        offers = []
        while not (batch := quota.take()):
            admit(version)
            assert left, "it waits for nothing"
            for number in list(left):
                left[number] -= 1
                if not left[number]:
                    del left[number]
                    if quota.finish_episode(number):
                        quota.judge(number, useful[number])
        batches.append(batch)
        if plan.overlaps:
            admit(version)
    return batches, began


@pytest.mark.parametrize("seed", range(200))
def test_each_group_is_in_one_batch_and_none_is_too_old(seed):
    random = Random(seed)
    size, max_age = random.randint(1, 5), random.randint(0, 3)
    plan = StreamPlan(
        work=None,
        size=size,
        in_flight=random.randint(size, size * (max_age + 1)),
        max_age=max_age,
        replacements=random.choice([0, 0, 1, 4 * size]),
        overlaps=max_age > 0 and random.random() < 0.5,
    )
    lengths = [int(random.paretovariate(0.8)) % 500 + 1 for _ in range(random.randint(1, 60))]
    useful = [random.random() < 0.6 for _ in lengths]
    batches, began = simulate(plan, lengths, useful)
    assert sorted(number for batch in batches for number in [*batch.groups, *batch.rejected]) == [*range(len(lengths))]
    assert all(version - began[number] <= max_age for version, batch in enumerate(batches) for number in batch.groups)
    assert all(len(batch.groups) == size for batch in batches[:-1])
    assert all(len(batch.rejected) <= plan.replacements for batch in batches)
    assert not any(useful[number] for batch in batches for number in batch.rejected)


def test_short_groups_go_first_until_the_long_one_is_due():
    plan = StreamPlan(work=None, size=1, in_flight=2, max_age=2)
    batches, _ = simulate(plan, [100, 1, 1, 1, 1], useful=None)
    assert [batch.groups for batch in batches] == [[1], [2], [0], [3], [4]]


def test_no_group_is_begun_that_the_last_step_could_not_take():
    plan = StreamPlan(work=None, size=2, in_flight=6, max_age=3)
    batches, began = simulate(plan, [9, 1, 7, 1, 1, 5, 1, 1, 1, 1], useful=None, steps=2)
    assert sorted(began) == sorted(number for batch in batches for number in batch.groups) == [0, 1, 2, 3]


def test_a_useless_group_is_replaced_while_the_others_are_sampled():
    quota = Quota(StreamPlan(work=None, size=2, replacements=5))
    quota.demand(Demand(stream=0, plan=None, offers=[Offer(number, 0, [None]) for number in range(5)]))
    assert [offer.number for offer in quota.admit()] == [0, 1]
    assert quota.finish_episode(1)
    quota.judge(1, useful=False)
    assert [offer.number for offer in quota.admit()] == [2]
