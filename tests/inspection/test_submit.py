"""`tp submit` refuses or warns of what would fail, or mislead, after the wait in the queue."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.lab.test_manual import blocks
from tests.support.jobs import write_rows
from tp.errors import suggest
from tp.inspection import code, inspector

pytestmark = pytest.mark.slow

SUMS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(64)]
REWARD, GAME = "common/rewards/mine.py", "common/environments/mine.py"
ENVIRONMENT = "import tp\nclass Game:\n def reset(self, task): return {}\n def step(self, action): return {}"


@pytest.fixture
def submit(experiment, tp, tiny_model, lab):
    def dry_run(*settings, method="grpo", rows=SUMS, files=None, command="submit", profile="cpu"):
        config = {
            "defaults": [],
            "policy": {"model_name": str(tiny_model)},
            "data": {"train": {"data_path": "a.jsonl"}},
        }
        config["rewards"] = [REWARD] if REWARD in (files or {}) else ["math"]
        if method != "grpo":
            del config["rewards"]
        if GAME in (files or {}):
            config |= {"environment": GAME, "rewards": []}
        folder = experiment(yaml.safe_dump(config), method=method).folder
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for name, text in (files or {}).items():
            (lab.root / name).parent.mkdir(parents=True, exist_ok=True)
            (lab.root / name).write_text(text)
        flags = [
            flag for setting in settings for flag in ("-g" if "," in setting and command == "sweep" else "-s", setting)
        ]
        return tp(command, "x", "--profile", profile, "--dry-run", *flags)

    return dry_run


def said(result, code, message):
    """Exactly one line, with its place."""
    lines = result.err.splitlines()
    assert (result.code, len(lines)) == (code, 1), result.err
    assert message in lines[0] and ("warning" in lines[0]) == (code == 0), result.err


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_sound_experiment_draws_no_word(submit, method):
    assert submit(method=method)[::2] == (0, "")


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        (["policy.max_total_sequence_length=131072"], 2, "is 131072, and"),
        (["policy.max_total_sequence_length=20"], 2, "all 64 training prompts that were tried are too long"),
        (["policy.generation.stop_token_ids=[151645]"], 2, "151645 is no token of"),
        (["policy.generation.max_new_tokens=2048"], 0, "is never reached"),
        (["policy.max_total_sequence_length=64", "policy.generation.max_new_tokens=62"], 0, "a typical response 30"),
        (["policy.generation.top_k=1"], 0, "makes the samples of a group alike"),
        (["policy.generation.stop_strings=['</think>']"], 0, "ends a response before its answer"),
        (["policy.tokenizer.chat_template_kwargs.enable_thinking=false"], 0, "never reads it"),
        (["policy.optimizer.kwargs.lr=0"], 0, "the weights will not change"),
        (["policy.lora_cfg.dim=64"], 0, "since enabled is false"),
        (["policy.megatron_cfg.scheduler.lr_warmup_iters=100"], 0, "the run has 2 step(s), all in the warm-up"),
        (["grpo.max_num_steps=300"], 0, "end after 2; raise grpo.max_num_epochs to 150"),
        (["grpo.val_at_start=true"], 0, "needs validation data"),
        (
            ["data.validation.data_path=a.jsonl"],
            0,
            "64 of the 64 validation rows have a prompt that is also trained on",
        ),
        (["checkpointing.metric_name=val/loss", "checkpointing.higher_is_better=false"], 0, "logs no val/loss"),
        (["rewards=[{name: math, weight: -1}]"], 0, "right answers are punished"),
        (["rewards=[math, format]"], 0, "format wants <think>, which no prompt asks for"),
        (["rewards=[exact_match]", r"data.default.prompt_template={} Use \boxed{}."], 0, "wants the bare answer"),
        (["grpo.reward_shaping.enabled=true", "policy.generation.max_new_tokens=64"], 0, "every response is penalised"),
    ],
)
def test_settings(submit, settings, code, message):
    said(submit(*settings), code, message)


@pytest.mark.parametrize(
    ("method", "rows", "code", "message"),
    [
        ("grpo", [{"question": row["question"]} for row in SUMS], 2, "the row has no answer"),
        ("grpo", [row | {"answer": "math"} for row in SUMS], 0, "has the answer 'math'"),
        ("grpo", [row | {"question": f"{row['question']} Answer: {row['answer']}"} for row in SUMS], 0, "give their"),
        ("grpo", [row | {"answer": row["answer"] % 2, "options": ["+", "?"]} for row in SUMS], 0, "count places"),
        ("sft", SUMS + [{"question": "x" * 2000, "answer": 1}] * 16, 0, "20% of the 80 training rows"),
        ("sft", SUMS * 9 + [{"question": "", "answer": 1}], 2, "a.jsonl:577: question is empty"),
        ("sft", [row | {"question": "<|im_start|>user\nHi<|im_end|>"} for row in SUMS], 0, "its text holds <|im_end|>"),
        ("sft", [row | {"choices": ["up", "down"]} for row in SUMS * 2], 0, "128 row(s) have 'choices'"),
    ],
)
def test_data(submit, method, rows, code, message):
    said(submit(method=method, rows=rows), code, message)


def test_one_row_in_a_thousand_that_the_template_cannot_take(submit, cases):
    chats = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "!"}]} for n in range(999)
    ]
    rows = [*chats, json.loads((cases / "tool_call.jsonl").read_text())]
    said(submit(method="sft", rows=rows), 2, "a.jsonl:1000: the chat template drops the tool call")


@pytest.mark.parametrize(
    ("files", "code", "message"),
    [
        ({REWARD: "import absent\ndef reward(c): return 1"}, 2, "No module named 'absent' (mine.py:1)"),
        ({REWARD: "def reward(c): return c.extra['tests']"}, 2, "KeyError: 'tests' (mine.py:1); besides prompt"),
        ({REWARD: "def reward(c): c.text == c.answer"}, 2, "returned None for every row that was tried"),
        ({REWARD: "def reward(c): return int(c.text) == int(c.answer)"}, 0, "fails on some replies"),
        ({REWARD: "def reward(c): return c.text == int(c.answer)"}, 0, "no higher than a wrong answer"),
        ({REWARD: "def reward(c): return 1"}, 0, "every reply that was tried earns the same"),
        ({REWARD: "raise RuntimeError('no CUDA device')\ndef reward(c): return 1"}, 0, "a node may do better"),
        ({REWARD: "import tools\ndef reward(c): return len(c.text)", "tools.py": ""}, 2, "not in a job's snapshot"),
        ({GAME: ENVIRONMENT.format("task.extra['board']", "tp.Outcome(1)")}, 2, "cannot start an episode: KeyError"),
        ({GAME: ENVIRONMENT.format("tp.Observation('?')", "tp.Outcome(int(action.text))")}, 0, "fails on the reply"),
        ({GAME: ENVIRONMENT.format(*["tp.Observation('?')"] * 2)}, 0, "never returns an Outcome"),
    ],
)
def test_the_users_code(submit, files, code, message):
    said(submit(files=files), code, message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("python: /nowhere/python", "is no program here"),
        ("container: {runtime: apptainer, image: /nowhere.sif}", "image, /nowhere.sif, does not exist"),
        ("setup: [source /nowhere/activate]", "script, /nowhere/activate, does not exist"),
        ("memory_per_device: 64M", "too little for a rank"),
        ("device: cuda\ngres: gpu:h100\ndevice_memory_gib: 140", "is 140, and a gpu:h100 has 80"),
    ],
)
def test_the_profile(submit, line, message):
    result = submit(method="sft", files={"profiles/mine.yaml": f"inherits: cpu\n{line}"}, profile="mine")
    assert result.code == 0 and message in result.err


@pytest.mark.parametrize(
    ("pattern", "message"), [("model-00002*", "No such file"), ("tokenizer*", "no tokenizer.json")]
)
def test_a_models_missing_file(submit, tiny_model, tmp_path, pattern, message):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns(pattern))
    said(submit(f"policy.model_name={model}", method="sft"), 2, message)


@pytest.mark.parametrize(
    "body", ["len(c.text.splitlines()) == 14", "c.text.replace(' ', '') == '{\"result\":%s}' % c.answer"]
)
def test_a_sound_reward_of_the_users_draws_no_word(submit, body):
    files = {REWARD: f"def reward(c): return {body}"}
    assert submit('data.default.system_prompt=Reply as {"result": N}', files=files)[::2] == (0, "")


def test_a_section_that_is_switched_off_on_purpose_draws_no_word(submit):
    assert submit("policy.lora_cfg={enabled: false, dim: 64}")[::2] == (0, "")


def test_a_sweep_checks_once(submit, monkeypatch):
    calls = []
    for owner, name in ((inspector, "skim_data"), (inspector, "try_tokens"), (code.RewardTrial, "run")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, real=real, **k: calls.append(name) or real(*a, **k))
    axes = ("grpo.seed=1,2", "policy.max_total_sequence_length=512,1024", "rewards.0.weight=1,2")
    assert submit("rewards=[{name: math}]", *axes, command="sweep")[::2] == (0, "")
    assert sorted(calls) == ["run", "skim_data", "try_tokens"]


def test_no_check_loads_torch_or_transformers(submit):
    assert submit().code == 0
    command = [sys.executable, "-X", "importtime", "-m", "tp", "submit", "x", "--profile", "cpu", "--dry-run"]
    imported = {line.rpartition("|")[2].strip() for line in subprocess.getoutput(" ".join(command)).splitlines()}
    assert "tokenizers" in imported and not imported & {"torch", "transformers"}


def test_validate_says_that_a_model_went_unchecked(experiment, tp):
    experiment("policy: {model_name: nobody/unknown}")
    result = tp("validate", "x", "--json")
    assert result.json()["warnings"] == [] and "nobody/unknown is unchecked" in result.err


def test_suggestions_are_near(experiment, tp):
    experiment("policy: {megatron_cfg: {apply_rope_fusion: true, tensor_parallel_size: 2}}")
    first, second = sorted(tp("validate", "x").err.splitlines())
    assert "did you mean" not in first and "did you mean policy.megatron_cfg.tensor_model_parallel_size?" in second
    assert suggest("val_size", ["batch_size"]) == "choose from batch_size"


@pytest.mark.parametrize("name", ["arithmetic", "gsm8k", "instructions", "preferences", "selfplay-sft", "selfplay"])
def test_no_shipped_example_gets_a_warning(tp, lab, name):
    shutil.copytree(Path(__file__).parents[2] / "experiments" / name, lab.root / "experiments" / name)
    result = tp("submit", name, "--profile", "h200:8" if name == "gsm8k" else "local", "--dry-run")
    assert result.code == 0 and "warning" not in result.err.replace("warning: checkpoints may take", "")


def test_the_manual(tp, lab):
    for line in "".join(blocks("checks.md", "sh")).splitlines():
        assert tp(*line.split()[1:]).code == 0
    write_rows(lab.root / "a.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(480)])
    config = "policy:\n  model_name: Qwen/Qwen3-8B\ndata:\n  train:\n    data_path: a.jsonl\ngrpo:\n  seed: 1\n"
    (lab.root / "experiments/sums/config.yaml").write_text(f"{config}  max_num_epochs: 1\n  max_num_steps: 300\n")
    [shown] = blocks("checks.md", "text")
    assert shown in tp("submit", "sums", "--profile", "h200:8", "--dry-run").err
