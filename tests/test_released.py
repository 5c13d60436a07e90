"""What a release stored still opens. Each run in tests/released/ took four steps, and has its checkpoint of step 2."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures.models import load_model
from tests.support.games import run_selfplay
from tests.support.jobs import run_method

LABS = sorted(Path(__file__).with_name("released").iterdir())
only_the_first = pytest.mark.parametrize("old_lab", LABS[:1], ids=lambda lab: lab.name, indirect=True)
after_the_first = pytest.mark.parametrize("old_lab", LABS[1:], ids=lambda lab: lab.name, indirect=True)


@pytest.fixture(params=LABS, ids=lambda lab: lab.name)
def old_lab(request, tmp_path, monkeypatch):
    lab = shutil.copytree(request.param, tmp_path / "lab")
    monkeypatch.chdir(lab)
    monkeypatch.delenv("TP_RUNS_DIR", raising=False)
    return lab


@pytest.fixture
def run_dir(old_lab):
    (run,) = old_lab.glob("runs/sums-*")
    return run


def test_the_lab_and_its_run_open(run_dir, tp):
    assert tp("validate", "sums") == (0, "", "")
    assert tp("job", "status", "sums", "--json").json()["state"] == "completed"
    assert [row["step"] for row in tp("job", "metrics", "sums", "--json").json()] == [1, 2, 3, 4]
    (run_dir / "job.log").write_text("one\ntwo\nthree\n")
    assert tp("job", "logs", "sums", "-n", "2", "--json").json() == ["two", "three"]
    assert tp("job", "resume", "sums", "-s", "sft.max_num_steps=6", "--dry-run").code == 0


@only_the_first
def test_what_has_no_digests_is_called_unchecked(run_dir, tp):
    code, out, _ = tp("job", "verify", "sums")
    assert (code, out.count("unchecked")) == (0, 2)


@after_the_first
@pytest.mark.parametrize("name", ["sums", "vowels", "paused"])
def test_its_digests_and_pins_still_match(old_lab, tp, name):
    checks = tp("job", "verify", name, "--json").json()["checks"]
    assert {"step_2", "the model", "the tokenizer", "the training data"} <= {check["name"] for check in checks}
    assert {check["result"] for check in checks} == {"ok"}
    assert tp("job", "status", name, "--json").json()["versions"]["tp"] == "0.1.1"
    assert tp("job", "resume", name, "-s", "checkpointing.save_period=1", "--dry-run").code == 0


@pytest.mark.slow
def test_the_checkpoint_exports_and_goes_on_as_it_did(run_dir, tp, ranks):
    assert tp("export", "sums", "--to", "out").code == 0
    assert load_model(Path("out")).config.hidden_size == 8
    then = {row["step"]: row for row in tp("job", "metrics", "sums", "--json").json()}
    config = json.loads((run_dir / "config.json").read_text())["values"]
    experiment = run_dir.parents[1] / "experiments/sums"
    config["policy"]["model_name"] = str(experiment / "model")
    config["data"]["train"]["data_path"] = str(experiment / "sums.jsonl")
    (now,) = ranks(1, run_method, "sft", run_dir, config)
    assert list(now) == [3, 4]
    for name in ("train/loss", "train/grad_norm"):
        assert [now[step][name] for step in now] == pytest.approx([then[step][name] for step in now], rel=1e-4)


@pytest.mark.slow
@only_the_first
def test_self_play_goes_on_as_it_did_on_twice_the_ranks(old_lab, tp, ranks):
    (run,) = old_lab.glob("runs/duel-*")
    assert tp("job", "resume", "duel", "-s", "training_iterations=6", "--dry-run").code == 0
    then = {row["step"]: row for row in tp("job", "metrics", "duel", "--json").json()}
    config = json.loads((run / "config.json").read_text())["values"]
    config["model_name"] = str(old_lab / "experiments/sums/model")
    run = run.rename(old_lab / "duel")  # the folder above a test's run is its lab
    now, _ = ranks(2, run_selfplay, run, config)
    assert list(now) == [3, 4] and then[3]["train/staleness"] > 0  # so the stored buffer counts
    for step, metrics in now.items():
        expected = {name: value for name, value in then[step].items() if name.startswith(("train/", "val/"))}
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.slow
@only_the_first
def test_a_grpo_run_goes_on_with_its_old_objective(old_lab, tp):
    """Its KL term is k1 with no score gradient. Renewing the experiment's lock does not reach the run."""
    then = {row["step"]: row for row in tp("job", "metrics", "vowels", "--json").json()}
    assert "kl_score_gradient: false → true" in tp("lock", "vowels").out
    resumed = tp("job", "resume", "vowels", "-s", "grpo.samples_to_log=1", "--wait")
    assert resumed.code == 0, resumed.err
    now = {row["step"]: row for row in tp("job", "metrics", "vowels", "--json").json()}
    assert now[3]["perf/step_s"] != then[3]["perf/step_s"]
    for name in ("train/loss", "train/grad_norm", "train/kl"):
        assert [now[step][name] for step in (3, 4)] == pytest.approx([then[step][name] for step in (3, 4)], rel=1e-3)
    (run,) = old_lab.glob("runs/vowels-*")
    assert (
        json.loads((run / "config.json").read_text())["values"]["loss_fn"]["use_importance_sampling_correction"] is None
    )


@pytest.mark.slow
@after_the_first
def test_paused_responses_go_on_from_their_stored_tokens(old_lab, tp):
    then = {row["step"]: row for row in tp("job", "metrics", "paused", "--json").json()}
    resumed = tp("job", "resume", "paused", "-s", "grpo.samples_to_log=1", "--wait")
    assert resumed.code == 0, resumed.err
    now = {row["step"]: row for row in tp("job", "metrics", "paused", "--json").json()}
    assert now[3]["perf/step_s"] != then[3]["perf/step_s"]
    assert (now[3]["train/trajectory_age"], now[3]["train/discarded_tokens"]) == (1, 0)
    for name in ("train/loss", "train/token_age"):
        assert now[3][name] == pytest.approx(then[3][name], rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sft.max_num_steps=2", "has taken 2 steps already"),
        ("policy.lora_cfg.enabled=true", "policy.lora_cfg: has changed since the checkpoint"),
        ("data.default.system_prompt=Add.", "the training data has changed"),
        ("sft.seed=7", "has changed since the checkpoint"),
    ],
)
def test_a_resume_that_cannot_go_on_is_refused(run_dir, tp, setting, message):
    result = tp("job", "resume", "sums", "-s", setting, "--dry-run")
    assert result.code == 2 and message in result.err


@only_the_first
def test_a_resume_with_more_steps_and_no_more_data_is_refused(run_dir, tp):
    record = run_dir / "checkpoints/step_2/checkpoint.json"
    saved = json.loads(record.read_text())
    saved["state"]["data"]["position"] = 10_000
    record.write_text(json.dumps(saved))
    result = tp("job", "resume", "sums", "-s", "sft.max_num_steps=600", "--dry-run")
    assert result.code == 2 and "sft.max_num_epochs: the run has used all" in result.err
