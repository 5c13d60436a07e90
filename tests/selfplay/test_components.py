"""The built-in components, against arithmetic written out."""

import subprocess
import sys
from collections import Counter
from random import Random

import pytest

from tp import selfplay
from tp.methods.reinforce.parts.buffers import EpisodeBuffer, StepBuffer
from tp.methods.reinforce.parts.samplers import Asynchronous, MajorityVoting, Mirror, WinRate
from tp.methods.reinforce.parts.templates import Qwen3ZeroShot
from tp.methods.reinforce.parts.transformations import FormatReward, InvalidMovePenalty, NormalizeByEnv, RoleAdvantage
from tp.selfplay import Checkpoint, Turn

CHECKPOINTS = [Checkpoint(f"iteration-{i}", i, 25, 8) for i in range(5)]
PUBLIC = {
    "BaseEnvSampler": "sample update state",
    "BaseModelSampler": "sample_opponent update keep state",
    "BaseActionSampler": "samples choose",
    "BasePromptTemplate": "prompt render action",
    "BaseBuffer": "turns add take state",
    "BaseFinalTransformation": "transform state",
    "BaseStepTransformation": "transform state",
    "BaseSamplingTransformation": "transform state",
    "Game": "name num_players options",
    "Checkpoint": "uid iteration mu sigma",
    "Turn": "game episode seat turns_left iteration text well_formed invalid reward ids logprobs",
    "SelfPlayComponent": "name kind factory",
}


def turn(**fields):
    usual = {"game": "a", "episode": 0, "seat": 0, "turns_left": 0, "iteration": 0, "text": "", "reward": 1.0}
    return Turn(**usual | {"well_formed": True, "invalid": False, "ids": [5, 6], "logprobs": [-1.0]} | fields)


def test_the_public_names_stay_and_need_no_torch():
    assert sorted(selfplay.__all__) == sorted(PUBLIC)
    for name, members in PUBLIC.items():
        thing = getattr(selfplay, name)
        assert set(members.split()) <= {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
    subprocess.run([sys.executable, "-c", "import sys, tp.selfplay; assert 'torch' not in sys.modules"], check=True)


def test_role_advantage_has_a_baseline_for_each_game_and_seat():
    advantage = RoleAdvantage().transform
    assert advantage(1, "a", 0) == pytest.approx(1 - 0.001)
    assert advantage(-1, "a", 1) == pytest.approx(-1 + 0.001)
    assert advantage(2, "b", 0) == pytest.approx(2 - 0.002)
    assert advantage(-1, "a", 0) == pytest.approx(-1 - (0.999 * 0.001 - 0.001), abs=1e-12)


def test_the_step_transformations():
    turns = [turn(), turn(well_formed=False), turn(invalid=True)]
    assert [FormatReward(0.5, -0.25).transform(one) for one in turns] == [1.5, 0.75, 1.5]
    assert [InvalidMovePenalty(0.5, -0.25).transform(one) for one in turns] == [1.5, 1.5, 0.75]


def test_normalising_is_by_game_with_the_populations_deviation():
    turns = [turn(game=game, reward=reward) for game, reward in zip("abaac", [1, 7, 2, 6, -3], strict=True)]
    assert NormalizeByEnv().transform(turns) == [-2, 0, -1, 3, 0]
    scale = ((4 + 1 + 9) / 3) ** 0.5 + 1e-8
    expected = [-2 / scale, 0, -1 / scale, 3 / scale, 0]
    assert NormalizeByEnv(z_score=True).transform(turns) == pytest.approx(expected, abs=1e-12)


def test_the_step_buffer_evicts_at_random_and_removes_what_it_gives():
    buffer, random = StepBuffer(20), Random(0)
    for episode in range(10):
        buffer.add([turn(episode=episode, turns_left=i) for i in range(4)], random)
    held = {(one.episode, one.turns_left) for one in buffer.turns}
    assert len(held) == 20 and min(held)[0] < 5
    taken = buffer.take(15, random)
    assert len(taken) == 15 and sorted((one.episode, one.turns_left) for one in taken + buffer.turns) == sorted(held)


def test_the_episode_buffer_splits_no_game_and_can_always_fill_a_batch():
    buffer, random = EpisodeBuffer(10), Random(0)
    for episode in range(10):
        buffer.add([turn(episode=episode)] * 3, random)
    assert len(buffer.turns) == 12
    assert [*Counter(one.episode for one in buffer.take(7, random)).values()] == [3, 3, 3]
    assert len(buffer.turns) == 3


def test_mirror_and_asynchronous():
    assert Mirror().sample_opponent(CHECKPOINTS, Random(0)) == CHECKPOINTS[-1]
    sampler = Asynchronous(k=3)
    chosen = {sampler.sample_opponent(CHECKPOINTS, Random(seed)) for seed in range(50)}
    assert chosen == {*sampler.keep(CHECKPOINTS)} == {*CHECKPOINTS[2:]}


def test_the_frozen_opponent_gives_way_above_the_win_rate():
    sampler, [first, *_, last] = WinRate(window=10), CHECKPOINTS
    assert sampler.sample_opponent([first], Random(0)) == first
    for reward in [-1, 0, -1] + [1] * 7:
        assert sampler.sample_opponent(CHECKPOINTS, Random(0)) == first
        sampler.update(first.uid, reward, -reward)
    assert sampler.sample_opponent(CHECKPOINTS, Random(0)) == first and sampler.keep(CHECKPOINTS) == [first]
    sampler.update(first.uid, 1, -1)
    assert sampler.sample_opponent(CHECKPOINTS, Random(0)) == last
    sampler.update(first.uid, 1, -1)
    assert sampler.state == {"opponent": last.uid, "wins": []}


def test_a_format_failure_has_no_vote():
    assert MajorityVoting().choose([None, "[1]", None, "[2]", None, "[2]"]) == 3
    assert MajorityVoting().choose([None, None]) == 0


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (r"\boxed{1}, no: \boxed{ col 3 }.", "[col 3]"),
        (r"\boxed{[2]}", "[2]"),
        (r"\boxed{\text{4}}", r"[\text{4}]"),
        ("[3]", None),
        (r"\boxed{}", None),
        (r"\boxed{3", None),
    ],
)
def test_the_action_is_the_last_box(reply, action):
    assert Qwen3ZeroShot().action(reply) == action
