"""The scheduler on real ranks, with engines that count instead of sampling."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random, SystemRandom
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow
GROUPS, SAMPLES = 12, 8


class Counting:
    """A request's response is the numbers up to its ``max_tokens``. Each step takes a random time."""

    most_tokens, most_requests = 10**6, 24

    def __init__(self):
        self.running, self.batches = {}, []

    def __len__(self):
        return len(self.running)

    def ready(self, policy, version):
        assert not self.running

    def change(self, update):
        for key in update.aborts:
            del self.running[key]
        self.running |= {key: (one, list(one.begun.ids)) for key, one in update.adds.items()}

    def step(self):
        from dataclasses import replace

        time.sleep(SystemRandom().random() / 500)
        self.batches.append([one.request.seed for one, _ in self.running.values()])
        for _, ids in self.running.values():
            ids.append(len(ids))
        ended = [key for key, (one, ids) in self.running.items() if len(ids) == one.room]
        responses = {key: replace(self.so_far(key), paused=False) for key in ended}
        self.running = {key: value for key, value in self.running.items() if key not in ended}
        return responses

    def so_far(self, key):
        from tp.inference.request import Response

        ids = list(self.running[key][1])
        return Response(ids, [0.0] * len(ids), "", False, [0] * len(ids), paused=True)

    def length(self, key):
        return len(self.running[key][1])


def length(group, sample):
    """The first rank's groups are long."""
    return Random(f"{group} {sample}").randint(40, 80) if group % 2 == 0 else 3


def rollout(size, replacements):
    from tp.device import world
    from tp.device.clock import Clock
    from tp.inference.config import GenerationConfig, VllmConfig
    from tp.inference.inbox import Scoring
    from tp.inference.letters import StreamPlan
    from tp.inference.limits import Limits
    from tp.inference.players import OneResponse
    from tp.inference.request import Request
    from tp.inference.sampler import GroupRequest, LocalSampler

    world.start("cpu")
    engine, scored_at = Counting(), {}

    def slowly(number, responses):
        time.sleep(SystemRandom().random() / 50)
        scored_at[number] = len(engine.batches)
        return number, responses

    score = partial(ThreadPoolExecutor(4).submit, slowly)

    limits = Limits(None, GenerationConfig(vllm_cfg=VllmConfig(tensor_parallel_size=1)), 1000)
    sampler = LocalSampler(SimpleNamespace(updates=0), limits, Clock(), engine)
    plan = StreamPlan(work=OneResponse(), size=size, replacements=replacements)
    stream = sampler.stream(plan, Scoring(score, is_useful=lambda group: group[0] not in (1, 2, 7)))
    for group in range(world.rank(), GROUPS, world.size()):
        requests = [Request([1], 100 * group + i, length(group, i)) for i in range(SAMPLES)]
        stream.offer(GroupRequest(group, requests, 1, group))
    stream.ask()
    batch = stream.wait()
    results = dict(stream.take(number).scored for number in batch.groups if stream.owns(number))
    return SimpleNamespace(batch=batch, results=results, batches=engine.batches, scored_at=scored_at)


@pytest.fixture(scope="module")
def twice(ranks):
    return [ranks(2, rollout, GROUPS, 0) for _ in range(2)]


def test_each_rank_gets_its_own_groups_whole(twice):
    for rank, found in enumerate(twice[0]):
        assert {group: [one.ids for one in responses] for group, responses in found.results.items()} == {
            group: [[*range(length(group, i))] for i in range(SAMPLES)] for group in range(rank, GROUPS, 2)
        }


def test_the_engines_share_the_work_evenly_and_sample_no_token_twice(twice):
    tokens = [sum(map(len, found.batches)) for found in twice[0]]
    assert sum(tokens) == sum(length(group, i) for group in range(GROUPS) for i in range(SAMPLES))
    assert max(tokens) < 1.2 * min(tokens)


def test_a_synchronous_rollout_has_the_same_batches_whatever_the_timing(twice):
    first, second = ([found.batches for found in run] for run in twice)
    assert first == second


def test_a_group_is_scored_while_others_are_sampled(twice):
    second = twice[0][1]
    assert second.scored_at[1] < len(second.batches)


def test_useless_groups_are_replaced_at_once_and_alike_in_every_run(ranks):
    first, second = (ranks(2, rollout, 6, 9) for _ in range(2))
    assert (first[0].batch.groups, first[0].batch.rejected) == ([0, 3, 4, 5, 6, 8], [1, 2, 7])
    assert [found.batches for found in first] == [found.batches for found in second]
    steps = [[{seed // 100 for seed in batch} for batch in found.batches] for found in first]
    replacement = min(step for own in steps for step, groups in enumerate(own) if 6 in groups)
    assert replacement < 20  # the long groups take 40 steps and more


def large_letter():
    from tp.device import world
    from tp.device.mail import Mail, connect

    world.start("cpu")
    mail = Mail(connect("test"))
    mail.claim(f"rank/{world.rank()}")
    if world.rank() == 1:
        for letter in ("first", Random(0).randbytes(20 << 20), "last"):
            mail.send("rank/0", letter)
        mail.flush()
    world.barrier()
    return mail.receive(f"rank/{world.rank()}") == ["first", Random(0).randbytes(20 << 20), "last"]


def test_a_letter_larger_than_the_store_takes_comes_whole_and_in_order(ranks):
    assert ranks(2, large_letter) == [True, False]
