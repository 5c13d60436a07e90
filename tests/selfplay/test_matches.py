"""The league and its games, with real environment processes, a real HTTP server and scripted replies."""

from itertools import cycle

import pytest

from tests.support.episodes import ScriptedSampler
from tests.support.games import DUEL, begin_season, selfplay_config
from tp.errors import InputError, JobError
from tp.runs.metrics import read_samples

pytestmark = pytest.mark.slow
BOXED = {"prompt_template": "qwen3-zs"}
CUSTOM = """
from tp.selfplay import BaseEnvSampler, BaseModelSampler


class Curriculum(BaseEnvSampler):
    def sample(self, games, random):
        return games[-1] if self.state.get("won") else games[0]

    def update(self, game, actor_reward, opponent_reward):
        self.state["won"] = actor_reward > opponent_reward


class Confused(BaseModelSampler):
    def sample_opponent(self, checkpoints, random):
        return None
"""


@pytest.fixture
def sampler(chat_tokenizer, monkeypatch):
    from tp.device import world

    monkeypatch.setattr(world, "rank", lambda: 0)
    monkeypatch.setattr(world, "size", lambda: 1)
    scripted = ScriptedSampler(chat_tokenizer(), lambda prompt: r"\boxed{z}")
    yield scripted
    for kept in scripted.kept.values():
        getattr(kept, "close", lambda: None)()


@pytest.fixture
def collector(sampler, tmp_path):
    def begin(game=None, rehearsal=False, **changes):
        (tmp_path / "custom.py").write_text(CUSTOM)
        config = selfplay_config(tmp_path, "model", BOXED | (game or {}), **changes)
        return begin_season(tmp_path / "run", config, sampler, rehearsal)

    return begin


@pytest.fixture
def against(collector, endpoint, tmp_path):
    """The metrics and the games of an evaluation against a model at the endpoint."""

    def evaluate(model, games=2, **settings):
        changes = {"env_sampler": {"eval": [{"id": DUEL, "fixed_opponent": model}]}, "evaluation_runs_per_env": games}
        made = collector(opponent_endpoint={"base_url": endpoint.url} | settings, **changes)
        return made.evaluate(), read_samples(tmp_path / "run", 1)

    return evaluate


def test_rewards_pass_the_three_stages_in_order(collector, sampler):
    sampler.say = lambda prompt: (
        r"\boxed{?}" if "Turn 3" in prompt else "no box" if "Turn 2" in prompt else r"\boxed{a}"
    )
    stages = {"final": {"role_advantage": {"tau": 0.25}}, "sampling": {"normalize_by_env": {"z_score": False}}}
    stages["step"] = {"format_reward": {"reward": 0.5, "penalty": -0.5}, "invalid_move_penalty": {"penalty": -2}}
    buffer = {"max_buffer_size": 4, "reward_transformations": stages}
    made = collector(
        {"options": {"rounds": 5, "fresh": False}},
        collection_workers=1,
        learner={"local_batch_size": 4},
        replay_buffer=buffer,
    )
    metrics, turns = made.fill(), sorted(made.batch(), key=lambda turn: len(turn.ids) + turn.seat)
    # Seat 1 loses by its first invalid move. The baselines become ±0.25, and the mean reward is then -0.25.
    before = [0.75 + 0.5, -0.75 + 0.5, 0.75 - 0.5, -0.75 + 0.5 - 2]
    assert [turn.reward for turn in turns] == [reward + 0.25 for reward in before]
    assert [(turn.seat, turn.turns_left) for turn in turns] == [(0, 1), (1, 1), (0, 0), (1, 0)]
    assert (metrics["Duel/seat_0/win_rate"], metrics["Duel/seat_1/loss_rate"], metrics["Duel/draw_rate"]) == (1, 1, 0)
    assert (metrics["invalid_moves"], metrics["format_failures"], metrics["game_length"]) == (0.25, 0.25, 4)

    first, _, third, _ = (sampler.tokenizer.decode(turn.ids) for turn in turns)
    assert first.startswith("<|im_start|>user\nThis is a two-player zero-sum game.") and "Observation: Turn 0" in first
    assert third.startswith(first) and third.endswith("<|im_start|>assistant\nno box")
    assert len(turns[2].logprobs) == len("no box") + 1


def test_the_loss_is_the_mean_over_turns_of_advantage_times_summed_logprobs():
    import torch

    from tests.selfplay.test_components import turn
    from tp.methods.reinforce.loss import grouped, reinforce_loss
    from tp.trainer.batch import Batch

    turns = [
        turn(ids=[1, 2, 3, 4], logprobs=[-1.0, -2.5], reward=2, iteration=3),
        turn(ids=[1, 2, 3, 4, 5, 6, 7], logprobs=[-9.0] * 4, reward=-0.5, iteration=2),
    ]
    [samples] = grouped(turns, 6, iteration=3)
    assert [sample.trained for sample in samples] == [[0, 0, 1, 1], [0, 0, 0, 1, 1, 1]]
    logprobs = torch.tensor([-1.0, -2, -3, -4, -5])
    losses, metrics = reinforce_loss(10, Batch(logprobs, logprobs, torch.tensor([2, 3]), samples))
    assert losses.tolist() == pytest.approx([-2 * (-1 - 2) / 10, 0.5 * (-3 - 4 - 5) / 10])
    assert metrics["logprob_gap"].tolist() == [0, 0.5]


def test_seats_are_shuffled_and_only_the_learners_give_turns(collector, sampler):
    respond, requests = sampler._respond, []
    sampler._respond = lambda request: requests.append(request) or respond(request)
    model_sampler = {"type": "win_rate", "opponent_temperature": 0.1, "opponent_top_k": 20}
    made = collector(model_sampler=model_sampler, collection_workers=3, learner={"local_batch_size": 16})
    made.fill()
    made.promote("iteration-1", 1)
    turns = made.batch()
    assert len({turn.episode for turn in turns}) == 16 and {turn.seat for turn in turns} == {0, 1}
    requests.clear()
    made.fill()
    settings = {(request.adapter.name, request.temperature, request.top_k) for request in requests}
    assert settings == {("iteration-1", None, None), ("iteration-0", 0.1, 20)} and sampler.most == 3


def test_a_curriculum_hears_of_results(collector):
    games = [{"id": DUEL, "num_actors": 1, "options": {"rounds": rounds}} for rounds in (1, 2)]
    env_sampler = {"type": "custom.py:Curriculum", "train": games}
    metrics = collector(env_sampler=env_sampler, model_sampler={"type": "fixed", "opponents": ["random"]}).fill()
    assert (metrics["Duel/game_length"], metrics["Duel#2/game_length"]) == (2, 4)
    assert metrics["rating"] > 25 > metrics["rating/random"]


def test_games_in_flight_are_played_after_a_resume(collector, tmp_path):
    made = collector(model_sampler={"type": "asynchronous", "k": 1})
    made.play_ahead()
    made.promote("iteration-1", 1)
    (checkpoint := tmp_path / "saved").mkdir()
    made.save(checkpoint)
    expected = made.fill(), made.batch()
    assert {turn.iteration for turn in expected[1]} == {0, 1}
    (resumed := collector(model_sampler={"type": "asynchronous", "k": 1})).restore({}, checkpoint)
    assert (resumed.fill(), resumed.batch()) == expected


def test_a_checkpoint_that_lacks_turns_or_is_newer_is_refused(collector, tmp_path):
    (made := collector()).fill()
    made.save(tmp_path)
    part = tmp_path / "buffer-0.jsonl"
    for damage in (lambda: part.write_text(part.read_text().partition("\n")[2]), part.unlink):
        damage()
        with pytest.raises(InputError, match=r"buffer-0\.jsonl is missing or damaged"):
            made.restore({}, tmp_path)
    (tmp_path / "selfplay.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="written by a newer tp"):
        made.restore({}, tmp_path)


def test_what_cannot_work_ends_the_job_with_a_reason(collector):
    with pytest.raises(JobError, match="the model sampler gave None; return one of the checkpoints"):
        collector(model_sampler={"type": "custom.py:Confused"}).fill()
    with pytest.raises(JobError, match="lists no legal actions"):
        collector({"options": {"listed": False}}, model_sampler={"type": "fixed", "opponents": ["random"]}).fill()


def test_the_majoritys_action_is_played_in_evaluation(collector, sampler):
    replies = cycle([r"\boxed{!}", "none", r"\boxed{~}", "none", r"so \boxed{~}"])
    sampler.say = lambda prompt: next(replies)
    metrics = collector(action_sampler={"type": "majority_voting"}).evaluate()
    assert (metrics["Duel/seat_0/win_rate"], metrics["Duel/seat_1/win_rate"]) == (1, 1)
    assert metrics["format_failures"] == 0


def test_a_rehearsal_asks_no_endpoint(collector, endpoint):
    changes = {
        "model_sampler": {"type": "fixed", "opponents": ["paid"]},
        "opponent_endpoint": {"base_url": endpoint.url},
    }
    assert collector(rehearsal=True, **changes).fill()["draw_rate"] == 1 and not endpoint.requests


def test_a_busy_endpoint_is_asked_again_when_it_says(against, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another endpoint")
    endpoint.retry_after = 1.5
    metrics, [game] = against("busy", games=1, max_tokens=9)
    (first, key, request), (second, *_) = endpoint.requests
    assert second - first >= 1.5 and key == "Bearer none" and request["max_tokens"] == 9
    assert "Observation: Turn 1" in request["messages"][0]["content"]
    assert (metrics["win_rate"], game["outcome"], game["completion"][-1]["content"]) == (1, "[A]", endpoint.says)


@pytest.mark.parametrize(
    ("model", "key", "reason"),
    [
        ("refusing", "k3y-k3y", "wrong key: Bearer ***"),
        ("hung", "k3y-k3y", "timed out"),
        ("mute", "k3y-k3y", "gave an empty reply"),
        ("fine", "", "OPPONENT_KEY is not set"),
    ],
)
def test_an_opponent_that_gives_no_reply_is_not_beaten(against, endpoint, monkeypatch, model, key, reason):
    monkeypatch.setenv("OPPONENT_KEY", key)
    metrics, games = against(model, api_key_env="OPPONENT_KEY", retries=0, timeout_seconds=1 if model == "hung" else 60)
    assert metrics["episode_errors"] == 1 and metrics["rating"] == 25 and not {"win_rate", "reward"} & {*metrics}
    assert len(games) == 2 and all(reason in game["error"] for game in games)
    assert key or not endpoint.requests
