"""Episodes with real environment processes and scripted replies."""

import time
from contextlib import suppress

import psutil
import pytest

from tests.support.episodes import write_environments
from tp import InputError, Task
from tp.config.schema import Context
from tp.envs.config import EnvironmentConfig
from tp.errors import JobError
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Scorer

pytestmark = pytest.mark.slow
FINE = "Outcome(1)"


@pytest.fixture
def play(sampler, tmp_path):
    """Plays a rollout for each list. A task may be given as the code of its steps."""
    from tp.inference.sampler import GroupRequest
    from tp.rollout.runner import EpisodeRequest, EpisodeRunner

    def run(*rollouts, name="Obedient", **settings):
        name = name if name.islower() else f"{write_environments(tmp_path)}:{name}"
        with EpisodeRunner(EnvironmentConfig(name=name, **settings), Context(tmp_path, tmp_path)) as runner:
            for given in rollouts:
                tasks = [Task(extra={"code": task}) if isinstance(task, str) else task for task in given]
                groups = [GroupRequest(i, [EpisodeRequest(task, i)]) for i, task in enumerate(tasks)]
                episodes = [episode for [episode] in sampler.submit(runner.work(sampler), groups).result()]
                runner.check(episodes)
        return episodes

    return run


def test_hundreds_of_episodes_are_in_flight_up_to_the_limit(play, sampler):
    sampler.say = lambda prompt: "ok" if sampler.most >= 200 else None
    episodes = play([f"Outcome({i})" for i in range(210)], concurrency=200)
    assert [episode.rewards for episode in episodes] == [[i] for i in range(210)]
    assert sampler.most == 200


def test_a_slow_environment_holds_up_no_other(play, tmp_path):
    flag = tmp_path / "the other has had five turns"
    slow, quick = play(
        [
            f"wait_for({str(flag)!r}) or Outcome(1)",
            Task(extra={"code": "Observation('More') if turn < 5 else Outcome(2)", "closed": str(flag)}),
        ]
    )
    assert (slow.rewards, quick.rewards, len(quick.turns)) == ([1], [2], 5)


def test_a_failure_costs_only_its_own_episode(play):
    failures = {
        "1 / 0": "ZeroDivisionError: division by zero (toys.py:",
        "exit(3)": "SystemExit: 3",
        "os.kill(os.getpid(), signal.SIGKILL)": "its process died",
        "None": "returned None instead of an Observation or an Outcome",
        "Outcome(float('nan'))": "gave the reward nan instead of a finite number",
        "Outcome([1, 2])": "instead of a number for each of 1 player(s)",
        "Observation('x', seat=1)": "asked seat 1 to act in a game of 1 player(s)",
        "Observation([])": "nothing to reply to",
        "Observation([{'role': 'user', 'content': 3}])": "needs a role and a content that are text",
        "Observation(self)": "instead of a list of dicts",
    }
    *failed, fine = play([*failures, "Observation('\\udcff') if turn == 1 else Outcome(1)"])
    for episode, reason in zip(failed, failures.values(), strict=True):
        assert episode.end == "error" and reason in episode.reason
    assert (fine.end, fine.rewards) == ("outcome", [1])


def test_a_hung_environment_is_killed_with_what_it_started(play, tmp_path):
    note = tmp_path / "pid"
    start = f"Path({str(note)!r}).write_text(str(subprocess.Popen(['sleep', '600']).pid))"
    hung, fine = play([f"{start} and 9**9**9**9", FINE], step_timeout_seconds=4)
    assert "environment.step_timeout_seconds (4)" in hung.reason and fine.end == "outcome"
    with suppress(psutil.NoSuchProcess):
        process, deadline = psutil.Process(int(note.read_text())), time.monotonic() + 60
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_the_time_limit_aborts_a_request(play, sampler):
    sampler.say = lambda prompt: None if "Never" in prompt else "ok"
    late, fine = play([Task(extra={"first": "Never"}), FINE], timeout_seconds=3)
    assert "environment.timeout_seconds (3)" in late.reason and fine.end == "outcome"
    assert len(sampler.aborted) == 1


def test_limits_on_turns_and_tokens(play, sampler):
    forever = ["Observation('More', reward=0.25, invalid=turn == 1)"]
    [episode] = play(forever, max_turns=4, unfinished_reward=-2)
    assert (episode.end, len(episode.turns), episode.rewards) == ("turns", 4, [4 * 0.25 - 2])
    assert episode.truncated and episode.numbers()["invalid_moves"] == 1 / 4

    [episode] = play(forever, max_tokens=7)  # "ok" and the end token are three
    assert (episode.end, [turn.tokens for turn in episode.turns]) == ("tokens", [3, 3, 1])

    vars(sampler.limits)["length"] = 60
    episode, too_long = play([*forever, Task(extra={"first": "x" * 60})])
    assert episode.end == "tokens" and len(episode.traces[0][0].ids) <= 60
    assert too_long.end == "error" and "policy.max_total_sequence_length (60)" in too_long.reason


def test_each_seat_has_its_own_conversation_and_reward(play, sampler):
    code = "Observation(f'Turn {turn}', seat=turn % 2, reward=turn) if turn < 3 else Outcome([10, -10], invalid=True)"
    [episode] = play([Task(players=2, extra={"code": code})])
    assert [(turn.seat, turn.invalid) for turn in episode.turns] == [(0, False), (1, False), (0, True)]
    assert episode.rewards == [10 + 1, -10 + 2]
    [first], [second] = ([sampler.tokenizer.decode(trace.ids) for trace in seat] for seat in episode.traces)
    assert "Turn 2" in first and "Turn 1" not in first and "Turn 1" in second and "Go" not in second


def test_global_random_numbers_follow_the_tasks_seed(play):
    episodes = play([Task(seed=seed, extra={"code": "Outcome(random.random())"}) for seed in (1, 1, 2)])
    assert episodes[0].rewards == episodes[1].rewards != episodes[2].rewards


def test_async_methods_share_a_loop(play):
    assert play([Task()], name="Asynchronous")[0].rewards == [1]


def test_an_environment_that_only_fails_stops_the_run(play):
    with pytest.raises(JobError, match="failed in all 2 episodes: ZeroDivisionError"):
        play(["1 / 0"] * 2)
    assert play([FINE], ["1 / 0"], ["1 / 0"], [FINE])[0].end == "outcome"
    with pytest.raises(JobError):
        play([FINE], ["1 / 0"], ["1 / 0"], ["1 / 0"])


def test_an_environment_that_cannot_be_imported_is_named(play, tmp_path):
    (tmp_path / "broken.py").write_text("import absent\nclass A(absent.Base): pass")
    with pytest.raises(InputError, match=r"A cannot be loaded: ModuleNotFoundError: .*absent.* \(broken.py:1\)"):
        play(name="broken.py")


def test_the_calculator_answers_calls_and_the_rewards_score_the_last_reply(play, sampler, tmp_path):
    from tp.rollout.episode import score_episodes

    def say(prompt):
        if "<tool_response>" in prompt and "Stubborn" not in prompt:
            return prompt.rpartition("<tool_response>")[2].partition("<")[0]
        return '<tool_call>{"name": "calculator", "arguments": {"expression": "12 * 13"}}</tool_call>'

    sampler.say = say
    questions = {"12 times 13?": "156", "12 plus 13?": "25", "Stubborn?": "156"}
    tasks = [Task(prompt=[{"role": "user", "content": text}], answer=answer) for text, answer in questions.items()]
    episodes = play(tasks, name="calculator", max_turns=3)
    assert episodes[0].metrics == {"tool_calls": 1} and len(episodes[0].traces[0]) == 1
    assert [message["role"] for message in episodes[0].transcript()["completion"]] == ["assistant", "tool", "assistant"]
    with Scorer(
        [RewardConfig(name="exact_match")], ScoringConfig(num_workers=1), Context(tmp_path, tmp_path)
    ) as scorer:
        scores = [score_episodes(scorer, task, [one]).result() for task, one in zip(tasks, episodes, strict=True)]
    assert [(score.total, bool(score.parts)) for [score] in scores] == [(1, True), (0, True), (0, False)]
