"""Real TRL, through the launcher."""

import json
import shutil

import pytest

from tests.fixtures.python import Python, finished
from tests.fixtures.toy import until
from tests.methods.test_failed_rewards import FLAKY
from tests.support.jobs import SUMS, VOWELS, with_its_log, write_rows
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import Run
from tp.runs.status import status

LABELLED = [
    {"prompt": row["question"], "completion": completion, "label": label}
    for row in SUMS
    for completion, label in ((row["answer"], True), ("no idea", False))
]


def settings(**values):
    return [part for key, value in values.items() for part in ("-s", f"{key}={value}")]


@pytest.fixture
def model(tmp_path):
    """As much of one as the login node looks at."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").touch()
    (folder / "tokenizer_config.json").write_text('{"chat_template": ""}')
    return folder


@pytest.mark.parametrize("method", ["trl/kto", "trl/grpo", "verl/grpo"])
def test_the_model_and_the_data_are_required_and_checked(lab, tp, method):
    assert tp("new", "x", "--method", method).code == 0
    code, _, err = tp("submit", "x", "--profile", "cpu", "--dry-run")
    assert code == 2 and "--model" in err and "--train-data" in err
    code, _, err = tp("validate", "x", "--model", "./no/model", "--train-data", "none.jsonl")
    assert code == 2 and "no/model" in err and "none.jsonl" in err


@pytest.mark.parametrize(
    ("method", "setting", "complaint"),
    [
        ("kto", "beta=-1", "beta"),
        ("kto", "learnig_rate=1e-5", "did you mean learning_rate"),
        ("kto", "per_device_train_batch_size=1", "2 at least"),
        ("kto", "extra.output_dir=/elsewhere", "tp sets"),
        ("grpo", "num_generations=3", "must divide"),
        ("grpo", "rewards.0.name=mth", "did you mean math"),
    ],
)
def test_a_wrong_key_stops_on_the_login_node(lab, tp, model, method, setting, complaint):
    write_rows(lab.root / "rows.jsonl", LABELLED)
    tp("new", "x", "--method", f"trl/{method}")
    command = ("validate", "x", "--profile", "cpu:2", "--model", model, "--train-data", "rows.jsonl")
    assert tp(*command).code == 0
    code, _, err = tp(*command, "-s", setting)
    assert code == 2 and complaint in err


def test_an_unclear_label_is_named_with_its_row(lab, tp, model):
    (lab.root / "rows.csv").write_text("Prompt,Completion,Label\na,b,TRUE\nc,d,0\ne,f,maybe\n")
    tp("new", "x", "--method", "trl/kto")
    code, _, err = tp("validate", "x", "--model", model, "--train-data", "rows.csv")
    assert code == 2 and "rows.csv:4" in err and "'maybe'" in err


@pytest.mark.slow
def test_the_node_checks_the_frameworks_version_in_the_profiles_python(lab, tp, model, tmp_path):
    other = Python(tmp_path / "other")
    (info := other.packages / "trl-0.9.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: trl\nVersion: 0.9.0\n")
    (lab.root / "profiles/old.yaml").write_text(f"inherits: local\ndevice: cpu\npython: {other.path}\n")
    write_rows(lab.root / "rows.jsonl", LABELLED)
    tp("new", "x", "--method", "trl/kto")
    assert tp("submit", "x", "--profile", "old:1", "--model", model, "--train-data", "rows.jsonl", "--wait").code == 1
    reason = tp("job", "status", "x", "--json").json()["reason"]
    assert "locked to trl==1.20.0" in reason and f"{other.path} has trl 0.9.0" in reason


@pytest.mark.slow
@pytest.mark.slurm
def test_kto_learns_on_two_nodes_and_goes_on_after_a_stop(lab, tp, slurm, tiny_model):
    write_rows(lab.root / "rows.jsonl", LABELLED)
    (lab.root / "profiles/one.yaml").write_text("inherits: cpu\ndevices_per_node: 1\ncpus_per_device: 1\n")
    assert tp("new", "my-kto", "--method", "trl/kto").code == 0
    flags = ["--model", tiny_model, "--train-data", "rows.jsonl", "--validation-data", "rows.jsonl"]
    flags += settings(max_steps=10_000, learning_rate=1e-3, lr_scheduler_type="constant", per_device_train_batch_size=4)
    run = Run(lab.runs / tp("submit", "my-kto", "--profile", "one:2", *flags, "--json").json()["run"])
    try:
        until(lambda: (run.progress().step or 0) >= 3 or not status(Run(run.dir)).active, 600)
    finally:
        tp("job", "stop", run.id)
    until(lambda: not status(Run(run.dir)).active)
    stopped = Checkpoints(run.dir).latest()
    assert stopped, run.log.read_text()
    before, last = read_metrics(run.dir), stopped.step + 5

    finished(tp("job", "resume", run.id, *settings(max_steps=last, save_total_limit=1), "--wait", "--json"))
    rows = tp("job", "metrics", run.id, "--json").json()
    assert [row["step"] for row in rows] == list(range(1, last + 1)) and rows[: stopped.step] == before
    assert rows[0]["train/loss"] == pytest.approx(0.5, abs=1e-4)  # the policy is the reference
    assert rows[stopped.step]["train/loss"] < 0.49 and rows[-1]["val/loss"] < 0.4
    (saved,) = Checkpoints(run.dir).all()
    assert saved.step == last and (saved.path / "model.safetensors").exists() and (saved.path / "config.json").exists()


@pytest.mark.slow
def test_grpo_scores_whole_groups_that_span_ranks(lab, tp, tiny_model):
    write_rows(lab.root / "rows.jsonl", SUMS)
    (lab.root / "common/rewards/vowels.py").write_text(VOWELS)
    whole = "def score(group):\n    return [len(group) * (len({str(one.prompt) for one in group}) == 1)] * len(group)\n"
    (lab.root / "common/rewards/whole.py").write_text(whole)
    tp("new", "x", "--method", "trl/grpo")
    rewards = [{"name": "vowels.py", "label": "vowels"}, {"name": "whole.py", "label": "whole", "weight": 0.5}]
    flags = ["--model", tiny_model, "--train-data", "rows.jsonl", *settings(**{"data.holdout": 0.1})]
    flags += settings(max_steps=2, num_generations=4, per_device_train_batch_size=6, per_device_eval_batch_size=2)
    flags += settings(max_completion_length=8, rewards=json.dumps(rewards), use_peft=True, learning_rate=1e-3)
    (lab.root / "profiles/here.yaml").write_text("inherits: local\ndevice: cpu\n")
    folder = finished(tp("submit", "x", "--profile", "here:2", *flags, "--wait", "--json"))
    first, second = read_metrics(folder)
    assert first["train/reward/whole"] == 4 and first["train/reward_errors"] == 0 and first["train/grad_norm"] > 0
    assert first["train/reward"] == pytest.approx(first["train/reward/vowels"] + 2, abs=1e-4)
    assert second["val/reward/whole"] == 4 and second["val/reward"] >= 2
    assert {sample["split"] for sample in read_samples(folder, 2)} == {"train", "validation"}
    assert (Checkpoints(folder).find("2").path / "adapter_model.safetensors").exists()


def _grpo_with_its_masks(folder, config):
    """Also, for each completion that reaches the loss, whether any of its tokens counts."""
    import trl

    counted, compute = [], trl.GRPOTrainer._compute_loss

    def spy(trainer, model, batch):
        counted.extend(batch["completion_mask"].any(dim=1).tolist())
        return compute(trainer, model, batch)

    trl.GRPOTrainer._compute_loss = spy
    return *with_its_log("trl/grpo", folder, config), counted


@pytest.mark.slow
def test_grpo_with_failing_rewards_another_end_token_and_a_damaged_checkpoint(ranks, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    file = model / "tokenizer_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>"))
    )
    (tmp_path / "flaky.py").write_text(FLAKY.replace("return 1", "return 1 + completion.truncated"))
    config = {
        "model_name_or_path": str(model),
        "data": {"train": write_rows(tmp_path / "rows.jsonl", SUMS)},
        "rewards": [{"name": "flaky.py"}],
        "scoring": {"num_workers": 1},
        "extra": {"generation_kwargs": {"forced_eos_token_id": 2}},  # each reply ends with <|im_end|>
    }
    config |= {"max_steps": 2, "save_steps": 1, "num_generations": 4, "max_completion_length": 4}
    folder = tmp_path / "run"
    (logged, log, first), (_, _, second) = ranks(2, _grpo_with_its_masks, folder, config)
    failed = sum(step["train/reward_errors"] for step in logged.values())
    assert 0 < failed == (first + second).count(False)
    assert [(step["train/reward"], step["train/grad_norm"]) for step in logged.values()] == [(1, 0)] * 2
    assert "completions made a reward fail, and are left out" in log
    assert not any("<|im_end|>" in sample["completion"] for sample in read_samples(folder, 1))

    weights = Checkpoints(folder).find("2").path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    (again, log, _), _ = ranks(2, _grpo_with_its_masks, folder, config)
    assert list(again) == [2] and "goes back to step 1" in log
