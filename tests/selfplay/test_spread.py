"""Turns stay spread over two real ranks, which changes nothing for the components or in the results."""

import gc
import json
import re
from random import Random
from types import SimpleNamespace

import pytest

from tests.support.episodes import ScriptedSampler
from tests.support.games import begin_season, selfplay_config
from tp.selfplay import Turn

pytestmark = pytest.mark.slow
CUSTOM = """
from copy import deepcopy
from dataclasses import replace

from tp.selfplay import BaseBuffer, BaseSamplingTransformation, BaseStepTransformation


class Length(BaseStepTransformation):
    def transform(self, turn):
        return len(turn.logprobs) + 100 * len(turn.text)


class Meddler(BaseBuffer):
    def add(self, turns, random):
        self.turns.extend([replace(turns[0], ids=[0, *turns[0].ids]), deepcopy(turns[1]), *turns[2:]])

    def take(self, count, random):
        taken = random.sample(self.turns, count)
        for turn in taken[1:]:  # the first is trained on again
            self.turns.remove(turn)
        return taken


class Sum(BaseSamplingTransformation):
    def transform(self, turns):
        return [turn.reward + sum(turn.ids) for turn in turns]
"""


class Signing(ScriptedSampler):
    """Each reply is a number of its own."""

    def _respond(self, request):
        self.say = lambda _: f"{Random(request.seed).randrange(10**8, 10**9)}#"
        return super()._respond(request)


def _in_memory(tokenizer):
    """The replies of which this process has the text or the ids."""
    from tp.rollout import conversation, episode

    found = set()
    for thing in gc.get_objects():
        if issubclass(type(thing), (Turn, episode.EpisodeTurn, conversation.Trace)):
            fields = vars(thing)
            found.update(re.findall(r"\d+#", fields.get("text", "") + tokenizer.decode(fields.get("ids", []))))
    return found


def _play(folder, config, sampler, source):
    """Two steps with a checkpoint between them, and the second again from the checkpoint in ``source``."""
    from tp.device import world

    collector, came, exchange = begin_season(folder, config, sampler), [], world.exchange
    world.exchange = lambda outgoing: came.append(exchange(outgoing)) or came[-1]  # so what only passes is found too
    metrics, seen = collector.fill(), _in_memory(sampler.tokenizer)
    world.exchange = exchange
    came.clear()
    steps = [(metrics, collector.batch())]
    (folder / "saved").mkdir(exist_ok=True)
    collector.save(folder / "saved")
    kept = _in_memory(sampler.tokenizer) - {turn.text for turn in steps[0][1]}
    steps.append((collector.fill(), collector.batch()))
    (collector := begin_season(folder, config, sampler)).restore({}, source / "saved")
    return SimpleNamespace(steps=[*steps, (collector.fill(), collector.batch())], seen=seen, kept=kept)


def _play_each(lab, configs, tokenizer):
    """One rank and two alike resume from the checkpoint of two."""
    from tp.device import world

    world.start("cpu")
    sampler, played = Signing(tokenizer), {}
    for name, config in configs.items():
        gc.freeze()  # which hides all that came before from the search
        played[name] = _play(lab / f"{name}-{world.size()}", config, sampler, lab / f"{name}-2")
    for kept in sampler.kept.values():
        kept.close()
    return played


@pytest.fixture(scope="module")
def lab_of_games(tmp_path_factory):
    (lab := tmp_path_factory.mktemp("spread")).joinpath("custom.py").write_text(CUSTOM)
    return lab


@pytest.fixture(scope="module")
def played(ranks, chat_tokenizer, lab_of_games):
    """For each config, what a single rank found, and then the first and the second of two."""
    game, sizes = {"options": {"rounds": 3}}, {"learner": {"local_batch_size": 17}, "games_to_log": 0}
    config = selfplay_config(lab_of_games, "model", game, **sizes)
    stages = {"step": {"length": {"type": "custom.py:Length"}}, "sampling": {"sum": {"type": "custom.py:Sum"}}}
    buffer = {"type": "custom.py:Meddler", "reward_transformations": stages}
    configs = {"built-in": config, "custom": config | {"replay_buffer": buffer}}
    two, one = (ranks(count, _play_each, lab_of_games, configs, chat_tokenizer()) for count in (2, 1))
    return {name: [rank[name] for rank in one + two] for name in configs}


@pytest.mark.parametrize("name", ["built-in", "custom"])
def test_two_ranks_take_the_steps_of_one_and_either_resumes_exactly(played, name):
    alone, first, second = played[name]
    steps = zip(first.steps, second.steps, strict=True)
    assert [(metrics, turns + more) for (metrics, turns), (_, more) in steps] == alone.steps
    assert alone.steps[2] == alone.steps[1] != alone.steps[0]


def test_no_rank_gets_the_others_games(played, lab_of_games):
    alone, first, second = played["built-in"]
    assert first.seen | second.seen == alone.seen and (len(first.seen), len(second.seen)) == (18, 12)  # of five games
    assert [len(rank.steps[0][1]) for rank in (first, second)] == [8, 9]
    assert first.kept | second.kept == alone.kept and len(first.kept) + len(second.kept) == 30 - 17
    saved = (lab_of_games / "built-in-2/saved/selfplay.json").read_text()
    assert json.loads(saved)["buffer_parts"] == [6, 7] and "#" not in saved


def test_components_of_ones_own_get_whole_turns(played):
    _, first, second = played["custom"]
    turns = [turn for rank in (first, second) for _, some in rank.steps for turn in some]
    assert len(turns) == 3 * 17 and all(turn.reward == 11 + 100 * 10 + sum(turn.ids) for turn in turns)
    assert all((turn.ids[0] == 0) == ((turn.seat, turn.turns_left) == (0, 2)) for turn in turns)
    assert len(first.seen & second.seen) == 2 * 2  # the buffer copies two turns of each of the second's games
