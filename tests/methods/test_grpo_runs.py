"""GRPO through real vLLM and Megatron, on tiny models."""

import re

import pytest

from tests.fixtures.models import FAMILIES, save_tokenizer
from tests.support.jobs import grpo_config, merged, run_method, with_its_log, write_rows
from tp.errors import JobError
from tp.runs.metrics import read_samples

pytestmark = pytest.mark.slow


def assert_on_policy(logged):
    assert list(logged) == [1, 2, 3]
    for metrics in logged.values():
        assert metrics["train/grad_norm"] > 0
        assert metrics["train/logprob_gap"] < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_follows_the_trainer_in_every_family(ranks, tiny_models, tmp_path, family):
    policy = {"megatron_cfg": {"tensor_model_parallel_size": 2}}
    config = grpo_config(tmp_path, tiny_models(family), policy=policy)
    assert_on_policy(ranks(2, run_method, "grpo", tmp_path / "run", config)[0])


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_it_follows_in_bfloat16(ranks, tiny_models, tmp_path, family):
    config = grpo_config(tmp_path, tiny_models(family), policy={"precision": "bfloat16"})
    logged = ranks(1, run_method, "grpo", tmp_path / "run", config)[0]
    assert [metrics["train/logprob_gap"] for metrics in logged.values()] == pytest.approx([0] * 3, abs=0.02)
    assert [metrics["train/is_oob_ratio"] for metrics in logged.values()] == [0] * 3  # so the correction is on


@pytest.mark.parametrize(
    ("count", "policy"),
    [
        (1, {"generation": {"temperature": 0.6}}),
        (1, {"generation": {"top_p": 0.7, "offload_optimizer": True}}),
        (1, {"generation": {"temperature": 0.6, "top_p": 0.8, "top_k": 20}}),
        (
            2,
            {
                "generation": {"vllm_cfg": {"tensor_parallel_size": 2}},
                "megatron_cfg": {"pipeline_model_parallel_size": 2},
            },
        ),
        (
            2,
            {
                "lora_cfg": {"enabled": True},
                "generation": {"temperature": 0.7},
                "megatron_cfg": {"tensor_model_parallel_size": 2},
            },
        ),
    ],
    ids=["temperature", "truncation and offload", "both", "vllm tp2 and trainer pp2", "lora"],
)
def test_sampler_and_trainer_compare_like_with_like(ranks, tiny_model, tmp_path, count, policy):
    config = grpo_config(tmp_path, tiny_model, policy=policy)
    assert_on_policy(ranks(count, run_method, "grpo", tmp_path / "run", config)[0])


def test_a_rollout_in_several_updates_is_the_same_on_one_rank_and_on_two(ranks, tiny_model, tmp_path):
    changes = {"policy": {"train_global_batch_size": 6}, "loss_fn": {"reference_policy_kl_penalty": 0.05}}
    config = grpo_config(tmp_path, tiny_model, grpo={"max_num_steps": 2}, **changes)
    one, two = (ranks(count, run_method, "grpo", tmp_path / str(count), config)[0] for count in (1, 2))
    for name in ("loss", "grad_norm", "reward", "kl", "entropy"):
        assert [two[step][f"train/{name}"] for step in two] == pytest.approx(
            [one[step][f"train/{name}"] for step in one], rel=1e-3
        )
    assert one[1]["train/logprob_gap"] < 1e-4 < one[1]["train/clip_fraction"]
    assert one[2]["train/kl"] > one[1]["train/kl"] > 0


def test_seeds_and_ranks_draw_different_samples_and_stop_strings_end_them(ranks, tiny_model, tmp_path):
    policy = {"generation": {"stop_strings": ["a", "E"], "max_new_tokens": 30}}
    grpo = {"max_num_steps": 1, "num_prompts_per_step": 2, "num_generations_per_prompt": 8, "samples_to_log": 16}
    config = grpo_config(tmp_path, tiny_model, policy=policy, grpo=grpo | {"val_at_end": False})
    (tmp_path / "sums.jsonl").write_text('{"question": "the same", "answer": "1"}\n' * 2)
    drawn = []
    for seed in (1, 2):
        ranks(2, run_method, "grpo", tmp_path / str(seed), merged(config, {"grpo": {"seed": seed}}))
        drawn += [sample["completion"] for sample in read_samples(tmp_path / str(seed), 1)]
    long = [text for text in drawn if len(text.partition("<|")[0]) > 3]
    assert len(set(long)) == len(long) > 16
    assert not any(stop in text[:-1] for text in drawn for stop in "aE")
    assert any(text.endswith(("a", "E")) for text in drawn)


def with_reward(tmp_path, model, expression, **changes):
    config = grpo_config(tmp_path, model, **changes)
    (tmp_path / "common/rewards/vowels.py").write_text(f"def score(completion):\n    return {expression}\n")
    return config


def test_dynamic_sampling_fills_a_batch_with_groups_that_differ(ranks, tiny_model, tmp_path):
    reward = "sum(map(ord, completion.text)) * (int(completion.answer) % 2)"
    config = with_reward(tmp_path, tiny_model, reward, grpo={"use_dynamic_sampling": True}, data={"shuffle": False})
    logged = ranks(2, run_method, "grpo", tmp_path / "run", config)[0]
    assert list(logged) == [1, 2]  # twelve prompts, of which six have an odd answer
    for metrics in logged.values():
        assert metrics["train/all_equal_groups"] == 0.5
        assert 12 * 23 < metrics["perf/tokens"] <= 12 * 33


@pytest.mark.parametrize(
    ("reward", "grpo"),
    [("0.35", {}), ("sum(map(ord, completion.text)) * completion.truncated", {"overlong_filtering": True})],
    ids=["equal rewards", "cut responses are filtered"],
)
def test_a_step_with_nothing_to_learn_is_zero(ranks, tiny_model, tmp_path, reward, grpo):
    policy = {"generation": {"max_new_tokens": 2, "top_k": 3}}
    config = with_reward(tmp_path, tiny_model, reward, grpo=grpo | {"max_num_steps": 1}, policy=policy)
    metrics = ranks(2, run_method, "grpo", tmp_path / "run", config)[0][1]
    assert (metrics["train/truncated"], metrics["train/loss"], metrics["train/grad_norm"]) == (1, 0, 0)
    assert grpo or metrics["train/logprob_gap"] < 1e-4


def test_the_reward_rises(ranks, tiny_model, tmp_path):
    grpo = {"max_num_steps": 12, "max_num_epochs": 4, "num_generations_per_prompt": 8, "val_at_start": True}
    logged = ranks(1, run_method, "grpo", tmp_path / "run", grpo_config(tmp_path, tiny_model, grpo=grpo))[0]
    assert logged[12]["train/reward"] > logged[1]["train/reward"] + 2
    assert logged[12]["val/reward"] > logged[0]["val/reward"] + 2


def test_the_log_says_how_often_a_reward_fails_and_why(ranks, tiny_model, tmp_path):
    changes = {"grpo": {"max_num_steps": 1}, "data": {"shuffle": False}}
    config = with_reward(tmp_path, tiny_model, "1 / (int(completion.answer) - 2)", **changes)
    (_, first), (_, second) = ranks(2, with_its_log, "grpo", tmp_path / "run", config)
    assert re.search(r"in step 1, 4 of 12 completions made a reward fail.*ZeroDivisionError", first)
    assert "in the validation at step 1, 1 of 4 completions" in first
    assert second == ""


def test_the_log_warns_where_the_bounds_drop_most_tokens(ranks, tiny_model, tmp_path):
    bounds = {"type": "icepop", "ratio_min": 1 - 1e-6, "ratio": 1 + 1e-6}
    loss_fn = {f"truncated_importance_sampling_{key}": value for key, value in bounds.items()}
    changes = {"grpo": {"max_num_steps": 1}, "policy": {"precision": "bfloat16"}, "loss_fn": loss_fn}
    config = with_reward(tmp_path, tiny_model, "len(completion.text)", **changes)
    ((_, log),) = ranks(1, with_its_log, "grpo", tmp_path / "run", config)
    assert re.search(r"in step 1, \d+% of the tokens had a weight out of bounds, and taught nothing", log)


def test_a_limit_on_the_gap_that_the_user_gave_is_named_as_the_cause(ranks, tiny_model, tmp_path):
    policy = {"precision": "bfloat16", "generation": {"max_logprob_gap": 1e-7}}
    config = with_reward(tmp_path, tiny_model, "len(completion.text)", policy=policy)
    with pytest.raises(JobError, match=r"the limit from policy\.generation\.max_logprob_gap is 1e-07"):
        ranks(1, run_method, "grpo", tmp_path / "run", config)


def test_it_follows_in_qwen3_5_as_a_causal_model_saves_it(ranks, tiny_models, tmp_path):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny_models("qwen3_5")).save_pretrained(model := tmp_path / "model")
    save_tokenizer(model)
    assert_on_policy(ranks(1, run_method, "grpo", tmp_path / "run", grpo_config(tmp_path, model))[0])


def test_a_reward_sees_what_the_template_and_a_prefill_began(ranks, tiny_model, tmp_path, cases):
    policy = {"tokenizer": {"chat_template": str(cases / "opens_think.jinja")}}
    rewards = [{"name": "format", "options": {"pattern": "^<think>\nSo,"}}]
    config = grpo_config(tmp_path, tiny_model, policy=policy, rewards=rewards, grpo={"max_num_steps": 1})
    turns = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "So,"}]
    config["data"] = {"train": write_rows(tmp_path / "begun.jsonl", [{"prompt": turns, "answer": 2}] * 3)}
    [metrics] = ranks(1, run_method, "grpo", tmp_path / "run", config)[0].values()
    assert metrics["train/reward"] == 1
    assert metrics["train/logprob_gap"] < 1e-4
