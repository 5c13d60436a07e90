"""`tp new --from-run`."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.fixtures.trained import completed
from tp.runs.checkpoints import Checkpoints
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import Run
from tp.runs.versions import Versions


@pytest.fixture
def move(lab, tp, tmp_path_factory, monkeypatch):
    """Copies a run out of the lab, deletes the lab, and enters a new one."""

    def to_a_new_lab(run):
        elsewhere = tmp_path_factory.mktemp("colleague")
        copy = Run(shutil.copytree(run.dir, elsewhere / "mail" / run.id))
        tp("init", elsewhere / "lab")
        monkeypatch.chdir(elsewhere / "lab")
        shutil.rmtree(lab.root)
        return copy

    return to_a_new_lab


@pytest.fixture
def queued(tiny_grpo, stand_in):
    """A run that has been submitted, and will never start."""
    stand_in("sbatch", "echo Submitted batch job 7")
    stand_in("scancel", "true")
    tiny_grpo()
    run = tiny_grpo.submit("--profile", "cpu:1", "-s", "grpo.seed=7", "-s", "rewards.0.weight=2")
    yield run
    shutil.rmtree(run.dir, ignore_errors=True)


@pytest.mark.slow
def test_it_repeats_a_run_bit_for_bit_with_the_first_lab_deleted(tiny_grpo, tp, move, tiny_model, tmp_path_factory):
    from tp.trainer.stored import Safetensors, Trained

    def outcome(run):
        weights = Trained(Checkpoints(run.dir).latest(), Safetensors(tiny_model))
        metrics = [{key: value for key, value in row.items() if "perf/" not in key} for row in read_metrics(run.dir)]
        return {name: weights.read(name) for name in weights.names}, metrics, read_samples(run.dir, 3)

    tiny_grpo()
    first = move(completed(tiny_grpo.submit("--profile", "local:1", "-s", "grpo.seed=7")))
    out = tp("new", "again", "--from-run", first.dir).out
    assert "are as they were" in out
    command = shlex.split(out.partition("Next: tp ")[2])
    second = completed(Run(Path(tp(*command, "--json").json()["dir"])))
    (weights, *records), (repeated, *repeated_records) = outcome(first), outcome(second)
    assert records == repeated_records
    assert all(torch.equal(weights[name], repeated[name]) for name in weights)

    tp("export", second.dir, "--to", "model")
    card = Path("model/README.md").read_text()
    assert "| Training data | `sums.jsonl` |" in card
    assert "| `grpo.seed` | `7` |" in card
    assert str(tmp_path_factory.getbasetemp()) not in card


def test_it_names_what_has_changed(queued, tp, move, tiny_model):
    from tp.runs.records import Attempt, History

    run = move(queued)
    History(attempts=(Attempt(launch=0, started=0, nodes="n", outcome="completed"),)).write(run.dir / "history.json")
    run.attempt(0).dir.mkdir(parents=True)
    Versions(tp="0.0.9", python="3", engines={"absent": "1"}, plugins={}).write(run.attempt(0).dir / "versions.json")
    with (run.dir / "snapshot/sums.jsonl").open("a") as rows:
        rows.write('{"question": "9+9?", "answer": "18"}\n')
    out = tp("new", "again", "--from-run", run.dir).out
    for change in ("tp was 0.0.9", "absent was 1, and is not installed", "the training data has changed"):
        assert change in out
    assert "the model" not in out
    config = yaml.safe_load(Path("experiments/again/config.yaml").read_text())
    assert (config["grpo"]["seed"], config["rewards"][0]["weight"]) == (7, 2)


def test_other_code_of_the_same_name_is_neither_replaced_nor_used(queued, tp, move):
    run = move(queued)
    Path("common/rewards/vowels.py").write_text("mine = 1\n")
    tp("new", "again", "--from-run", run.dir)
    assert Path("common/rewards/vowels.py").read_text() == "mine = 1\n"
    assert tp("validate", "again").code == 0


def test_set_is_the_origin_of_the_one_key_that_it_set(queued):
    origins = json.loads((queued.dir / "config.json").read_text())["origins"]
    assert {key: origin for key, origin in origins.items() if key.startswith("rewards")} == {
        "rewards.0.name": "experiments/tiny/config.yaml:1",
        "rewards.0.weight": "--set",
    }


def test_an_edit_to_the_snapshot_is_named(queued, tp):
    assert tp("job", "verify", queued.id).code == 0
    snapshot = queued.dir / "snapshot"
    with (snapshot / "common/rewards/vowels.py").open("a") as code:
        code.write("# edited\n")
    (snapshot / "experiments/tiny/helper.py").touch()
    (snapshot / "configs/base/dpo.yaml").unlink()
    out = tp("new", "again", "--from-run", queued.id).out
    assert "changed in the snapshot after the submission: common/rewards/vowels.py\n" in out
    assert "missing from the snapshot: configs/base/dpo.yaml\n" in out
    assert "added to the snapshot after the submission: experiments/tiny/helper.py\n" in out
    verified = tp("job", "verify", queued.id)
    assert verified.code == 1
    assert "changed since the run was submitted: common/rewards/vowels.py" in verified.out


def test_a_run_that_lost_its_snapshot_does_not_verify(queued, tp):
    shutil.rmtree(queued.dir / "snapshot")
    verified = tp("job", "verify", queued.id)
    assert verified.code == 1
    assert str(queued.dir / "snapshot") in verified.out


def test_a_run_of_a_sweep_is_repeated_without_the_sweeps_folder(lab, tiny_grpo, stand_in, tp, move):
    stand_in("sbatch", "echo Submitted batch job 7")
    stand_in("scontrol", "echo MaxArraySize = 1001")
    tiny_grpo()
    (lab.root / "experiments/tiny/check.sh").touch(0o755)
    rows = (lab.root / "sums.jsonl").read_bytes()
    assert tp("sweep", "tiny", "--profile", "cpu:1", "-g", "grpo.seed=3,4").code == 0
    first, second = sorted(lab.runs.glob("*/snapshot.zip"))
    assert first.samefile(second)
    run = move(Run(second.parent))
    out = tp("new", "again", "--from-run", run.dir).out
    assert out.splitlines()[2:-1] == ["  the run has no record of its software"]  # since it never started
    assert yaml.safe_load(Path("experiments/again/config.yaml").read_text())["grpo"]["seed"] == 4
    assert Path("experiments/again/sums.jsonl").read_bytes() == rows
    assert os.access("experiments/again/check.sh", os.X_OK)
    assert tp("validate", "again").code == 0
    checks = tp("job", "verify", run.dir, "--json").json()["checks"]
    assert {"snapshot", "the training data"} <= {check["name"] for check in checks}
    assert {check["result"] for check in checks} == {"ok"}
    (run.dir / "snapshot.zip").write_text("cut short")
    assert "snapshot.zip is damaged" in tp("new", "other", "--from-run", run.dir).err


def test_a_sweep_takes_a_file_whose_name_is_not_utf8(lab, stand_in, tiny_grpo, tp):
    stand_in("sbatch", "echo Submitted batch job 7")
    stand_in("scontrol", "echo MaxArraySize = 1001")
    stand_in("scancel", "")
    tiny_grpo()
    (lab.root / "experiments/tiny" / os.fsdecode(b"caf\xe9.txt")).touch()
    assert tp("sweep", "tiny", "--profile", "cpu:1", "-g", "grpo.seed=3,4").code == 0


def test_a_run_without_its_snapshot(make_run, tp):
    make_run("s-0", sweep="s")
    assert "copy its sweep's folder" in tp("new", "again", "--from-run", "s-0").err


@pytest.mark.slow
def test_a_run_that_began_from_another_is_repeated_without_that_one(toy, tp):
    parent = completed(toy.submit("local"))
    child = completed(toy.submit("local", "--init-from", parent.id))
    shutil.rmtree(parent.dir)
    command = shlex.split(tp("new", "again", "--from-run", child.id).out.partition("Next: tp ")[2])
    again = completed(Run(Path(toy.json(*command)["dir"])))
    assert toy.weights(again) == toy.weights(child) != toy.weights(completed(toy.submit("local")))


def test_code_that_the_snapshot_lacks_is_pinned_and_named(lab, tiny_grpo, stand_in, tp, move):
    stand_in("sbatch", "echo Submitted batch job 7")
    tiny_grpo(rewards=[{"name": "lib/mine.py:score"}])
    shutil.copytree(lab.root / "common/rewards", lab.root / "lib")
    (lab.root / "lib/vowels.py").rename(lab.root / "lib/mine.py")
    code = (lab.root / "lib/mine.py").read_text()
    submitted = tp("submit", "tiny", "--profile", "cpu:1", "--json")
    assert "lib/mine.py is read in place" in submitted.err
    run = Run(Path(json.loads(submitted.out)["dir"]))
    (lab.root / "lib/mine.py").write_text(f"{code}# edited")
    assert tp("job", "verify", "tiny").code == 1
    run = move(run)
    assert "there is no file lib/mine.py" in tp("new", "without", "--from-run", run.dir).out
    Path("lib").mkdir()
    Path("lib/mine.py").write_text(f"{code}# another")
    assert "the code in mine.py has changed" in tp("new", "other", "--from-run", run.dir).out
