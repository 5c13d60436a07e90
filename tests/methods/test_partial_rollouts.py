"""Partial rollouts, and checkpoints from the middle of a rollout, through real vLLM and Megatron."""

from collections import Counter

import pytest

from tests.methods.test_grpo_episodes import TP2, episodes_config
from tests.support.jobs import SUMS, grpo_config, merged, run_method, saved_responses
from tests.support.pool import run_with_pool
from tp.errors import Interrupted
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples

pytestmark = pytest.mark.slow
LOOP = {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "max_num_steps": 99, "samples_to_log": 99}
PARTIAL = {"partial_rollouts": {"enabled": True, "max_trajectory_age_steps": 2}}
# One token in twenty ends a response, so their lengths differ widely.
UNEVEN = {"generation": {"max_new_tokens": 40, "stop_token_ids": list(range(10, 100, 20))}}


def uneven_config(folder, model, **changes):
    base = {"grpo": LOOP | {"val_at_end": False}, "policy": UNEVEN, "checkpointing": {"enabled": True}}
    return grpo_config(folder, model, **merged(base, changes))


def trained(run):
    rows = [row for row in read_metrics(run) if row["step"]]
    return [one for row in rows for one in read_samples(run, row["step"]) if one["split"] == "train"]


def assert_each_prompt_once(run, samples=2):
    assert sorted(Counter(one["prompt"] for one in trained(run)).values()) == [samples] * len(SUMS)


def column(run, name):
    return [row[name] for row in read_metrics(run) if name in row]


def disturbed(how, step, engine_steps, folder, config, pool=False):
    """After that many engine steps of that step's rollout, the job is warned or killed."""
    from tp.inference import sampler
    from tp.inference.batch import ContinuousBatch
    from tp.runs.job import Job

    real, taken = ContinuousBatch.step, []
    sampler._SECONDS_BETWEEN_LOOKS = 0
    warning = folder.with_name("warning")
    warning.unlink(missing_ok=True)

    def counted(batch):
        taken.extend([None] * (batch._version == step - 1))
        if len(taken) == engine_steps:
            if how == "killed":
                raise KeyboardInterrupt
            warning.touch()
        return real(batch)

    ContinuousBatch.step = counted
    Job.stop_requested = lambda self: warning.exists()
    try:
        run_with_pool(1, "grpo", folder, config) if pool else run_method("grpo", folder, config)
    except (Interrupted, KeyboardInterrupt):
        return True
    return False


def noting_samples(folder, config):
    """The response of each sample that goes to the trainer, with the log-probs and the ages of its tokens."""
    from tp.loop.agreement import Agreement

    update, seen = Agreement.update, []

    def noted(self, step, groups, loss, **more):
        for one in (one for group in groups for one in group):
            seen.append((list(one.ids[-one.targets :]), list(one.extras["sampled"]), list(one.extras["age"])))
        return update(self, step, groups, loss, **more)

    Agreement.update = noted
    run_method("grpo", folder, config)
    return seen


@pytest.mark.parametrize(("count", "policy"), [(1, {"lora_cfg": {"enabled": True}}), (2, {}), (2, TP2)])
def test_every_prompt_is_trained_once_within_the_age(ranks, tiny_model, tmp_path, count, policy):
    config = uneven_config(tmp_path, tiny_model, grpo=PARTIAL | {"val_period": 2}, policy=merged(UNEVEN, policy))
    run = tmp_path / "run"
    seen = [one for theirs in ranks(count, noting_samples, run, config) for one in theirs]
    assert_each_prompt_once(run)
    assert 0 < max(column(run, "train/trajectory_age")) <= 2
    assert any(len(set(ages)) > 1 for *_, ages in seen)
    assert all(ages == sorted(ages, reverse=True) for *_, ages in seen)
    assert sum(column(run, "train/response_tokens")) == sum(len(ids) for ids, *_ in seen)
    assert column(run, "train/discarded_tokens") == [0] * 6
    assert len(column(run, "train/is_oob_ratio")) == 6  # so the correction is on
    assert all(0 <= share <= 1 for share in column(run, "perf/engine_0/occupancy"))


def test_it_holds_across_warnings_and_kills_and_responses_go_on_from_the_saved_tokens(ranks, tiny_model, tmp_path):
    config = uneven_config(tmp_path, tiny_model, grpo=PARTIAL, checkpointing={"enabled": True, "save_period": 2})
    run = tmp_path / "run"
    # One rank, since two race each other for the tokens that are sampled before a pause.
    assert all(ranks(1, disturbed, "warned", 1, 3, run, config))
    assert Checkpoints(run).latest().step == 0
    assert all(ranks(1, disturbed, "killed", 4, 1, run, merged(config, {"checkpointing": {"in_background": False}})))
    assert Checkpoints(run).latest().step == 2
    assert all(ranks(1, disturbed, "warned", 3, 2, run, config))
    assert Checkpoints(run).latest().step == 2
    saved = saved_responses(run)
    assert any(one.paused and len(one.ids) > 2 for one in saved)

    seen = [one for theirs in ranks(2, noting_samples, run, config) for one in theirs]
    assert_each_prompt_once(run)
    for one in saved:
        begun = len(one.ids)
        assert (list(one.ids), list(one.logprobs)) in [(ids[:begun], logprobs[:begun]) for ids, logprobs, _ in seen]
    assert column(run, "train/discarded_tokens") == [0] * 6
    assert max(column(run, "train/trajectory_age")) <= 2


def test_a_synchronous_run_that_is_saved_in_a_rollout_takes_the_unbroken_runs_steps(ranks, tiny_model, tmp_path):
    config = uneven_config(tmp_path, tiny_model, grpo={"max_num_steps": 3})
    ranks(2, run_method, "grpo", unbroken := tmp_path / "unbroken", config)
    run = tmp_path / "run"
    for step in (1, 3):
        assert all(ranks(2, disturbed, "warned", step, 2, run, config))
        assert Checkpoints(run).latest().step == step - 1
        assert any(one.paused and one.ids for one in saved_responses(run))
    ranks(2, run_method, "grpo", run, config)
    assert trained(run) == trained(unbroken)
    for name in ("loss", "grad_norm", "discarded_tokens", "token_age"):
        assert column(run, f"train/{name}") == column(unbroken, f"train/{name}")


def test_a_warning_in_a_validation_saves_its_step(ranks, tiny_model, tmp_path):
    config = uneven_config(tmp_path, tiny_model, grpo={"max_num_steps": 2, "val_period": 1})
    run = tmp_path / "run"
    assert all(ranks(1, disturbed, "warned", 2, 1, run, config))
    assert Checkpoints(run).latest().step == 1
    assert column(run, "val/accuracy") == []
    ranks(1, run_method, "grpo", run, config)
    assert len(column(run, "val/accuracy")) == 2


def test_a_warning_does_not_wait_for_a_slow_reward(ranks, tiny_model, tmp_path):
    config = uneven_config(tmp_path, tiny_model, grpo={"max_num_steps": 1}, scoring={"timeout_seconds": 600})
    reward = tmp_path / "common/rewards/vowels.py"
    quick = reward.read_text()
    warn = f"open({str(tmp_path / 'warning')!r}, 'w')"
    reward.write_text(f"import time\n\ndef score(completion):\n    time.sleep(3)\n    {warn}\n    time.sleep(500)\n")
    run = tmp_path / "run"
    assert all(ranks(2, disturbed, "warned", 9, 1, run, config))
    assert Checkpoints(run).latest().step == 0
    assert len(saved_responses(run)) == 4
    reward.write_text(quick)
    ranks(1, run_method, "grpo", run, config)
    assert column(run, "train/discarded_tokens") == [0]


def test_tokens_that_a_resumed_run_may_not_use_are_counted_and_their_prompts_kept(ranks, tiny_model, tmp_path):
    config = uneven_config(tmp_path, tiny_model, grpo=PARTIAL)
    run = tmp_path / "run"
    assert all(ranks(1, disturbed, "warned", 2, 1, run, config))
    step = Checkpoints(run).latest().step
    ranks(1, run_method, "grpo", run, merged(config, {"grpo": {"partial_rollouts": {"enabled": False}}}))
    assert_each_prompt_once(run)
    assert column(run, "train/discarded_tokens")[step] > 0
    assert not any(column(run, "train/trajectory_age")[step:])
    assert max(column(run, "train/logprob_gap")[step:]) < 1e-4


@pytest.mark.parametrize("pool", [False, True], ids=["partial", "asynchronous and partial"])
def test_dynamic_sampling_trains_each_useful_prompt_once(ranks, tiny_model, tmp_path, pool):
    loop = PARTIAL | {"use_dynamic_sampling": True, "async_grpo": {"enabled": pool}, "val_period": 2}
    config = uneven_config(tmp_path, tiny_model, grpo=loop)
    reward = "def score(completion):\n    return sum(map(ord, completion.text)) * (int(completion.answer) % 2)\n"
    (tmp_path / "common/rewards/vowels.py").write_text(reward)
    run = tmp_path / "run"
    assert ranks(3 if pool else 1, disturbed, "warned", 2, 2, run, config, pool)[0]
    ranks(2, run_with_pool, 1, "grpo", run, config) if pool else ranks(2, run_method, "grpo", run, config)
    assert_each_prompt_once(run)
    assert len([norm for norm in column(run, "train/grad_norm") if norm]) == 3  # six of the answers are odd
    assert sum(column(run, "train/discarded_tokens")) > 0


def test_episodes_pause_and_are_played_again_from_a_checkpoint(ranks, tiny_model, tmp_path):
    loop = LOOP | PARTIAL | {"val_period": 2}
    config = episodes_config(tmp_path, tiny_model, {"turns": 2}, data=True, grpo=loop, checkpointing={"enabled": True})
    config = merged(config, {"policy": {"generation": UNEVEN["generation"] | {"max_new_tokens": 20}}})
    run = tmp_path / "run"
    assert all(ranks(1, disturbed, "warned", 2, 2, run, config))
    assert saved_responses(run)
    ranks(2, run_method, "grpo", run, config)
    assert sorted(Counter(str(one["prompt"]) for one in trained(run)).values()) == [2] * len(SUMS)
    assert column(run, "train/turns") == [2] * 6
    assert column(run, "train/discarded_tokens") == [0] * 6
    assert 0 < max(column(run, "train/trajectory_age")) <= 2
