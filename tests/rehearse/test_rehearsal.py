"""`tp rehearse`, through real processes."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import SUMS, write_rows
from tests.support.rl import save_classifier
from tp.rehearse import watch

pytestmark = pytest.mark.slow
REWARD = "common/rewards/own.py"


@pytest.fixture
def rehearse(tp, lab, experiment, tiny_models, monkeypatch):
    """Rehearses an experiment with that config, and sees that nothing is left of it."""

    def run(*flags, command="rehearse", method="grpo", family="qwen3", rows=SUMS, **config):
        data = write_rows(lab.root / "rows.jsonl", rows)
        policy = {"model_name": str(tiny_models(family))} | config.pop("policy", {})
        config |= {"policy": policy, "data": {"train": data, "validation": data}}
        experiment(method=method).config_file.write_text(json.dumps(config))
        before, children = set(lab.root.rglob("*")), set(psutil.Process().children(recursive=True))
        with tempfile.TemporaryDirectory() as scratch:
            monkeypatch.setattr(tempfile, "tempdir", scratch)
            result = tp(command, "x", *flags)
            monkeypatch.setattr(tempfile, "tempdir", None)
            assert os.listdir(scratch) == []
        assert (set(lab.root.rglob("*")), set(psutil.Process().children(recursive=True))) == (before, children)
        return result

    return run


def test_grpo_with_equal_rewards_in_a_gpu_install(rehearse, lab, tmp_path, monkeypatch):
    # As with no driver: the package is there, and fails once it is used.
    (site := tmp_path / "site/triton").mkdir(parents=True)
    (site / "__init__.py").write_text("raise RuntimeError('0 active drivers')")
    monkeypatch.setenv("PYTHONPATH", str(site.parent), prepend=os.pathsep)
    (lab.root / REWARD).write_text(
        "import os\n\ndef reward(completion):\n    assert len(os.sched_getaffinity(0)) <= 2\n"
        "    return float(completion.text == completion.answer and len(completion.text) == 1)\n"
    )
    rows = [*SUMS, *[{"question": "long " * 30, "answer": "many"}] * 4]
    policy = {"max_total_sequence_length": 64, "megatron_cfg": {"expert_model_parallel_size": 4}}
    result = rehearse("--profile", "h200:16", "--json", family="qwen3_moe", rows=rows, policy=policy, rewards=[REWARD])
    checks = {entry["check"]: entry for entry in result.json()["checks"]}
    assert [name for name, entry in checks.items() if entry["status"] != "passed"] == ["data", "lengths"]
    assert "validation rows have a prompt that is also trained on" in checks["data"]["detail"]
    assert {"snapshot", "tokenizer", "save", "resume", "validation", "export"} <= checks.keys()
    assert checks["layout"]["detail"] == "EP 2, on two CPU ranks"
    assert (checks["lengths"]["figures"]["over_limit"], checks["rewards"]["figures"]["mean"]) == (0.25, 0.75)
    for step in (checks["step 1"]["figures"], checks["step 2"]["figures"]):
        assert step["train/reward/own"] == 0 < step["train/grad_norm"]
        assert step["train/logprob_gap"] < 1e-4
    prompt, response = checks["sample"]["sample"]
    assert prompt["text"].endswith("<|im_start|>assistant\n") and not prompt["trained"] and response["trained"]
    assert 0 < checks["resources"]["figures"]["memory_gib"] < 8


def test_distillation_from_the_policys_own_model_beside_a_reward_model(rehearse, tiny_model, tmp_path):
    """The stand-ins must differ, or there would be nothing to distil."""
    rewards = [{"name": "reward_model", "options": {"model_name": str(save_classifier(tmp_path / "rm", tiny_model))}}]
    teacher = {"model_name": str(tiny_model)}
    result = rehearse("--profile", "h200:1", "--json", method="distillation", teacher=teacher, rewards=rewards)
    figures = {entry["check"]: entry for entry in result.json()["checks"]}["step 2"]["figures"]
    assert figures["train/forward_kl"] > 1e-3
    assert figures["train/reward/reward_model"] != 0


def test_submit_rehearses_first_and_no_weights_are_needed(rehearse, tiny_models, tmp_path):
    model = shutil.copytree(tiny_models("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ("--profile", "h200:1", "--rehearse", "--dry-run", "--json", "--no-validate")
    policy = {"model_name": str(model), "lora_cfg": {"enabled": True}}
    result = rehearse(*flags, command="submit", method="sft", policy=policy)
    assert "#SBATCH" in result.json()["script"]
    for words in ("<|im_start|>assistant\n              ⟦0<|im_end|>⟧", "✓ step 2", "an adapter", "rehearsal passed"):
        assert words in result.err


def failed(result, *words, code=2):
    assert (result.code, "Traceback" in result.err, "✓ model" in result.out) == (code, False, False), result.err
    assert all(word in result.err for word in words), result.err


def test_a_reward_that_raises_stops_the_submission(rehearse, lab):
    (lab.root / REWARD).write_text("def reward(completion):\n    return 1 / (int(completion.answer) - 4)\n")
    result = rehearse("--profile", "local", "--rehearse", command="submit", rewards=[REWARD])
    failed(result, "rows.jsonl:9", "own.py:2", "ZeroDivisionError", code=1)


def test_a_column_that_the_reward_misses(rehearse, lab):
    (lab.root / REWARD).write_text("def reward(completion):\n    return completion.extra['level']\n")
    result = rehearse(rows=[row | {"Level": 1} for row in SUMS], rewards=[REWARD])
    failed(result, "rows.jsonl:1", "KeyError: 'level'", "has the columns ['Level']", code=1)


def test_a_column_that_the_reader_misses(rehearse):
    failed(rehearse("-s", "data.default.input_key=problem"), "rows.jsonl", "problem")


def test_an_import_error_in_common(rehearse, lab):
    (lab.root / "common/shared.py").write_text("import no_such_package\n")
    (lab.root / REWARD).write_text("from common import shared\n\ndef reward(completion):\n    return 0\n")
    failed(rehearse(rewards=[REWARD]), "own.py:1", "ModuleNotFoundError", "no_such_package")


def test_a_tokenizer_with_no_chat_template(rehearse, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    failed(rehearse(policy={"model_name": str(model)}), "has no chat template")


def test_all_prompts_too_long(rehearse):
    result = rehearse("-s", "policy.max_total_sequence_length=8", rewards=["exact_match"])
    failed(result, "all 12 prompts", "the shortest needs 24 tokens", "raise policy.max_total_sequence_length")


def test_it_ends_itself_above_its_memory(rehearse, monkeypatch):
    monkeypatch.setattr(watch, "MEMORY", 1)
    failed(rehearse(), "it took over", code=1)


@pytest.mark.parametrize("command", ["rehearse", "plan"])
def test_another_trainer_is_refused(tp, experiment, command):
    made = experiment(method="custom/custom")
    Path(made.folder / "train.sh").touch()
    failed(tp(command, "x", "--profile", "h200:8"), "custom/custom does not run on tp's trainer")


def test_an_agents_sequences_are_shown_with_their_trained_tokens(rehearse, lab):
    (lab.root / "common/agent.py").write_text(
        "import time\nfrom openai import OpenAI\n\n"
        "def run(task):\n"
        "    time.sleep(3)\n"
        "    for question in ('First?', 'Second?'):\n"
        "        OpenAI().chat.completions.create(model='m', messages=[{'role': 'user', 'content': question}])\n"
        "    return 1\n"
    )
    result = rehearse(environment={"name": "agent", "options": {"function": "common/agent.py:run"}}, rewards=[])
    assert result.code == 0, result.out + result.err
    first, second = re.split(r"sequence \d of 2", result.out)[1:]
    assert re.search(r"First\?[^⟦]*⟦", first) and re.search(r"Second\?[^⟦]*⟦", second) and "First?" not in second
