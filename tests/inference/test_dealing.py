"""Which engine gets which episode."""

from collections import Counter

from tp.inference.dealing import Dealer
from tp.inference.letters import Assignment, Key, Order, Report
from tp.inference.players import OneResponse


class Engines:
    def __init__(self, count, most_tokens=10**6, most_requests=1024):
        self.sizes = {"most_tokens": most_tokens, "most_requests": most_requests}
        self.count, self.serial = count, 0
        self.dealer = Dealer([Report(engine=i, serial=0, tokens={}, **self.sizes) for i in range(count)])

    def offer(self, prompts, samples):
        for group, tokens in enumerate(prompts):
            for i in range(samples):
                self.dealer.enqueue(Assignment(Key(0, group, i), 0, None, tokens, {}))

    def deal(self):
        self.serial += 1
        self.orders = [Order(self.serial) for _ in range(self.count)]
        self.dealer.deal({0: OneResponse()}, self.orders)
        return [Counter(one.key.group for one in order.assignments) for order in self.orders]

    def report(self, engine, tokens, **news):
        self.dealer.note(Report(engine=engine, serial=self.serial, tokens={0: tokens}, **news, **self.sizes))


def test_32_prompts_fill_8_engines_with_whole_groups():
    engines = Engines(8)
    engines.offer([100] * 32, samples=16)
    assert [sorted(dealt.values()) for dealt in engines.deal()] == [[16] * 4] * 8


def test_groups_are_split_only_as_far_as_engines_would_be_idle():
    engines = Engines(8)
    engines.offer([100] * 2, samples=16)
    assert [[*dealt.values()] for dealt in engines.deal()] == [[4]] * 8


def test_long_prompts_are_spread_by_their_tokens():
    engines = Engines(2)
    prompts = [5000, 10, 5000, 10]  # by rank, one engine would get both long ones
    engines.offer(prompts, samples=4)
    assert [sum(prompts[group] for group in dealt) for dealt in engines.deal()] == [5010, 5010]


def test_what_has_no_room_goes_to_the_first_engine_that_frees_some():
    engines = Engines(2, most_tokens=1000)
    engines.offer([800] * 3, samples=4)
    assert engines.deal() == [{0: 4}, {1: 4}]
    engines.report(0, tokens=950)
    engines.report(1, tokens=0, finished=[Key(0, 1, i) for i in range(4)])
    assert engines.deal() == [{}, {2: 4}]


def test_an_engine_takes_the_rest_of_its_own_group_first():
    engines = Engines(2, most_requests=2)
    engines.offer([10] * 3, samples=3)
    assert engines.deal() == [{0: 2}, {1: 2}]
    engines.report(1, tokens=20, finished=[Key(0, 1, 0), Key(0, 1, 1)])
    assert engines.deal() == [{}, {1: 1, 2: 1}]


def test_an_idle_engine_takes_over_half_of_a_busy_one():
    engines = Engines(2)
    engines.offer([10] * 4, samples=8)
    engines.deal()
    busy, idle = (order.assignments for order in engines.orders)
    engines.report(0, tokens=5000)
    engines.report(1, tokens=0, finished=[one.key for one in idle])
    engines.deal()
    assert [order.recall for order in engines.orders] == [8, 0]
    engines.report(0, tokens=2500, returned=busy[8:])
    assert engines.deal() == [{}, {2: 8}]
