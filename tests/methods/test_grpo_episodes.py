"""GRPO in environments, through real vLLM and Megatron."""

import re

import pytest

from tests.support.episodes import write_environments
from tests.support.jobs import grpo_config, merged, run_method, with_its_log, write_rows
from tp.runs.metrics import read_samples

pytestmark = pytest.mark.slow
TP2 = {"generation": {"vllm_cfg": {"tensor_parallel_size": 2}}}


def episodes_config(folder, model, options, *, data=False, **changes):
    environment = {"name": f"{write_environments(folder)}:Echo", "options": options}
    policy = {"max_total_sequence_length": 160, "generation": {"max_new_tokens": 6, "val_temperature": 1.0}}
    config = grpo_config(folder, model, policy=policy, environment=environment, grpo={"max_num_steps": 2})
    return merged(config if data else config | {"data": None, "rewards": []}, changes)


def test_random_delays_and_failures_at_vllm_tp2(ranks, tiny_model, tmp_path):
    options = {"delay": 0.1, "flaky": 12}
    config = episodes_config(tmp_path, tiny_model, options, policy=TP2, environment={"concurrency": 8})
    logged, log = ranks(2, with_its_log, "grpo", tmp_path / "run", config)[0]
    assert re.search(r"in step \d, \d+ of \d+ episodes failed.*no route", log)
    for metrics in logged.values():
        assert metrics["train/grad_norm"] > 0 and metrics["train/logprob_gap"] < 1e-4
        assert (metrics["train/turns"], metrics["train/sequences"]) == (3, 1)
        assert metrics["train/reward"] == metrics["train/reward/environment"] > 0
    assert 0 < logged[1]["train/episode_errors"] + logged[2]["train/episode_errors"] < 1
    assert logged[2]["val/accuracy"] > 0 and logged[2]["val/env/letters"] > 0

    samples = read_samples(tmp_path / "run", 1)
    whole = next(sample for sample in samples if not sample["error"])
    assert [message["role"] for message in whole["prompt"] + whole["completion"]] == ["user", "assistant"] * 3
    assert all(sample["reward"] is None and "no route" in sample["error"] for sample in samples if sample["error"])
    assert len({sample["prompt"][0]["content"] for sample in samples}) == 3  # three groups, each with one task


def test_a_reproducible_run_with_data_and_new_sequences_resumes_exactly(ranks, tiny_model, tmp_path):
    def run(name, steps):
        config = episodes_config(
            tmp_path,
            tiny_model,
            {"turns": 2, "delay": 0.05, "fresh": True},
            data=True,
            environment={"reproducible": True},
            grpo={"max_num_steps": steps, "val_at_end": False},
            policy={"train_global_batch_size": 6},
            checkpointing={"enabled": True},
        )
        metrics = ranks(1, run_method, "grpo", tmp_path / name, config)[0][steps]
        return {name: value for name, value in metrics.items() if name.startswith("train/")}

    unbroken = run("unbroken", 2)
    run("resumed", 1)
    assert run("resumed", 2) == unbroken
    assert unbroken["train/sequences"] == 2 and unbroken["train/logprob_gap"] < 1e-4
    parts = unbroken["train/reward/environment"], unbroken["train/reward/score"]
    assert min(parts) > 0 and unbroken["train/reward"] == pytest.approx(sum(parts))


def test_the_policy_learns_from_all_its_turns(ranks, tiny_model, tmp_path):
    grpo = {"max_num_steps": 8, "num_prompts_per_step": 2, "num_generations_per_prompt": 12, "val_at_end": False}
    policy = {"generation": {"max_new_tokens": 3}, "optimizer": {"kwargs": {"lr": 2e-3}}}
    config = episodes_config(tmp_path, tiny_model, {"turns": 2}, grpo=grpo, policy=policy)
    logged = ranks(2, run_method, "grpo", tmp_path / "run", config)[0]
    # One reply has room for three vowels.
    assert logged[1]["train/reward"] < 1.5 and logged[8]["train/reward"] > 3.1


def test_a_run_outlives_a_rollout_in_which_every_episode_fails(ranks, tiny_model, tmp_path):
    codes = ["Outcome(vowels(action.text))", "1 / 0"]
    rows = write_rows(tmp_path / "codes.jsonl", [{"question": "?", "code": code} for code in codes])
    config = episodes_config(tmp_path, tiny_model, {}, grpo={"num_prompts_per_step": 1})
    config |= {"data": {"train": rows, "shuffle": False}, "environment": f"{write_environments(tmp_path)}:Obedient"}
    logged = ranks(1, run_method, "grpo", tmp_path / "run", config)[0]
    assert [(step["train/episode_errors"], step["train/grad_norm"] > 0) for step in logged.values()] == [
        (0, True),
        (1, False),
    ]
