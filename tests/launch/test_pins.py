"""A run goes on only with the inputs that it began with."""

import json
import shlex
import shutil
import threading
from pathlib import Path

import pytest

from tests.fixtures.models import save_model
from tests.lab.test_manual import blocks
from tests.runs.test_checkpoints import flip
from tests.support.jobs import SUMS, write_rows
from tp.config.schema import Context
from tp.data import hosted
from tp.data.source_config import SourceConfig
from tp.errors import InputError, JobError
from tp.lab.lab import Lab
from tp.lab.resolve import resolve_on_node
from tp.launch.dispatch import Dispatch, Queueing
from tp.launch.resume import prepare_resume
from tp.models import hub
from tp.node import provenance
from tp.runs.checkpoints import Checkpoints
from tp.runs.records import Attempt, History
from tp.runs.run import Run

pytestmark = pytest.mark.slow


def on_node(run):
    run = Run(run.dir)
    return resolve_on_node(run.home / "snapshot", run.launch.inputs)


def end(run):
    launches = len(Run(run.dir).record.launches)
    ended = Attempt(launch=launches - 1, started=1, nodes="n", outcome="stopped")
    History(attempts=(ended,) * launches).write(run.dir / "history.json")


@pytest.fixture
def submit(lab, experiment, tp, tiny_model, tmp_path, monkeypatch):
    """Gives a stopped run with an empty checkpoint. The model and the validation data lie outside the lab."""
    monkeypatch.setattr(Dispatch, "queue", lambda *_, **__: None)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (lab.root / "data").mkdir()
    write_rows(lab.root / "data/train.jsonl", SUMS[:8])
    data = {"train": {"data_path": "data/train.jsonl"}, "validation": write_rows(tmp_path / "val.jsonl", SUMS[8:])}
    experiment(method="sft").config_file.write_text(json.dumps({"policy": {"model_name": str(model)}, "data": data}))

    def make(*flags):
        run = Run(Path(tp("submit", "x", "--profile", "local", "--json", *flags).json()["dir"]))
        checkpoints = Checkpoints(run.dir)
        checkpoints.draft(1).mkdir(parents=True)
        checkpoints.publish(1, {}, {})
        end(run)
        return run

    return make


CHANGES = {
    "the model": lambda folder: flip(next(folder.glob("model/*.safetensors")), -1),
    "the tokenizer": lambda folder: (file := folder / "model/chat_template.jinja").write_text(f" {file.read_text()}"),
    "the validation data": lambda folder: write_rows(folder / "val.jsonl", SUMS[9:]),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_refused_until_it_is_accepted(submit, tp, tmp_path, what):
    run = submit()
    assert tp("job", "verify", run.id).code == 0
    CHANGES[what](tmp_path)
    code, _, err = tp("job", "resume", run.id)
    assert code == 2 and f"{what} has changed" in err and "--accept-changes" in err
    assert f"{what} has changed" in tp("eval", run.id, "--profile", "local").err
    assert tp("job", "verify", run.id).code == 1
    with pytest.raises(JobError, match=f"{what} has changed"):  # as after a requeue
        provenance.require_pinned_inputs(run, on_node(run))
    assert tp("job", "resume", run.id, "--accept-changes").code == 0
    provenance.require_pinned_inputs(run, on_node(run))
    assert "changed on purpose after step 1" in tp("job", "verify", run.id).out


def test_other_validation_rows_by_a_setting_are_a_change(submit, tp):
    run = submit()
    for setting in ("sft.max_val_samples=2", "data.validation.system_prompt=Add."):
        assert "the validation data has changed" in tp("job", "resume", run.id, "-s", setting).err


def test_a_run_without_validation_may_gain_some(submit, tp, tmp_path):
    run = submit("-s", "data.validation=null")
    assert tp("job", "resume", run.id, "-s", f"data.validation={{data_path: {tmp_path}/val.jsonl}}").code == 0


@pytest.mark.parametrize("path", ["data/train.jsonl", "data", "data/*.jsonl"])
@pytest.mark.parametrize("flag", [("-s", "data.train.data_path={}"), ("--train-data", "{}")])
def test_small_data_goes_into_the_snapshot(submit, tp, lab, path, flag):
    run = submit(flag[0], flag[1].format(path))
    shutil.rmtree(lab.root / "data")
    assert tp("job", "verify", run.id).code == 0
    assert tp("job", "resume", run.id).code == 0


def test_so_does_data_that_is_named_from_the_experiments_folder(submit, tp, lab):
    config = lab.root / "experiments/x/config.yaml"
    config.write_text(config.read_text().replace("data/train", "../../data/train"))
    run = submit()
    shutil.rmtree(lab.root / "data")
    assert tp("job", "verify", run.id).code == 0


def test_a_copied_lab_reads_its_own_model(submit, tp, lab, tmp_path, monkeypatch):
    shutil.move(tmp_path / "model", lab.root / "model")
    config = lab.root / "experiments/x/config.yaml"
    config.write_text(config.read_text().replace(str(tmp_path / "model"), "model"))
    run = submit()
    monkeypatch.chdir(shutil.copytree(lab.root, tmp_path / "copy"))
    CHANGES["the model"](lab.root)
    assert tp("job", "verify", run.id).code == 0


def test_an_adapter_is_started_from_only_on_its_own_base(submit, tp, tmp_path):
    checkpoints = Checkpoints(submit().dir)
    checkpoints.draft(2).mkdir()
    checkpoints.publish(2, {}, {"trainer": {"adapter": {"rank": 8}}})
    parent = checkpoints.folder.parent.name
    child = submit("--init-from", parent)
    provenance.require_pinned_inputs(child, on_node(child))
    shutil.rmtree(child.dir / "init")
    assert "init cannot be found" in tp("job", "verify", child.id).out
    shutil.copytree(checkpoints.folder / "step_1", child.dir / "init")
    with pytest.raises(JobError, match="--init-from weights has changed"):
        provenance.require_pinned_inputs(child, on_node(child))
    CHANGES["the model"](tmp_path)
    assert "was trained on other weights" in tp("submit", "x", "--profile", "local", "--init-from", parent).err


@pytest.mark.parametrize("name", ["snapshot/snapshot.json", "inputs.json", "config.json"])
def test_a_damaged_record_is_named(submit, tp, name):
    (submit().dir / name).write_text("{")
    code, out, _ = tp("job", "verify", "x", "--json")
    assert code == 1 and name in out and "step_1" in out


@pytest.mark.parametrize("runs_apart", [False, True])
def test_a_lab_that_was_moved_resumes(submit, tp, lab, tmp_path, monkeypatch, runs_apart):
    monkeypatch.setattr("tp.lab.snapshot._SMALL", 0)
    if runs_apart:
        monkeypatch.setenv("TP_RUNS_DIR", str(tmp_path / "scratch"))
    run = submit("--model", shutil.move(tmp_path / "model", lab.root / "model"))
    monkeypatch.chdir(lab.root.rename(tmp_path / "moved"))
    assert tp("job", "verify", run.id).code == 0
    assert tp("job", "resume", run.id).code == 0


def test_of_two_resumes_at_once_one_wins(submit, lab, monkeypatch):
    run = submit()
    first, second = (prepare_resume(Lab(lab.root), Run(run.dir), None, [], Queueing()) for _ in range(2))
    inside, done = threading.Event(), threading.Event()
    add_launch = type(first)._add_launch
    monkeypatch.setattr(type(first), "_add_launch", lambda *a: (inside.set(), done.wait(60), add_launch(*a)))
    (thread := threading.Thread(target=first.start, kwargs={"attached": False})).start()
    inside.wait(60)
    with pytest.raises(InputError, match="is being resumed by another command"):
        second.start(attached=False)
    done.set()
    thread.join()
    with pytest.raises(InputError, match="was resumed meanwhile"):
        second.start(attached=False)
    assert len(Run(run.dir).record.launches) == 2


def test_versions_are_recorded_and_a_change_is_said(submit, tp, monkeypatch, capfd):
    run = submit()
    for number in (0, 1):
        run.attempt(number).create()
        provenance.record_versions(run, run.attempt(number), None)
        monkeypatch.setattr(provenance, "__version__", "9.9")
    assert "to 9.9" in capfd.readouterr().out
    versions = tp("job", "status", "x", "--json").json()["versions"]
    assert {"tp", "torch", "megatron-core", "vllm", "tp-gemma"} <= versions.keys()


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_keeps_its_commit_when_main_moves(submit, tp, fake_hub, tiny_model, tmp_path):
    from huggingface_hub import hf_hub_download

    first = fake_hub.push(files_of(tiny_model))
    run = submit("--model", "someone/model")
    second = fake_hub.push(files_of(save_model(tmp_path / "other", "llama")))
    hf_hub_download("someone/model", "config.json")  # as another program would
    assert hub.fetch_model("someone/model", on_node(run).context).name == first
    shutil.rmtree(tmp_path / "hub")
    assert tp("job", "resume", run.id).code == 0
    assert hub.fetch_model("someone/model", on_node(run).context).name == first
    assert hub.fetch_model("someone/model", on_node(submit("--model", "someone/model")).context).name == second


def test_a_key_chooses_the_revision(submit, tp, fake_hub, tiny_model):
    tagged = fake_hub.push(files_of(tiny_model), branch="v1")
    run = submit("--model", "someone/model", "-s", "policy.model_revision=v1")
    assert hub.fetch_model("someone/model", on_node(run).context).name == tagged
    flags = ("submit", "x", "--profile", "local", "-s", "policy.model_revision=v2")
    assert "has no revision v2" in tp(*flags, "--model", "someone/model").err
    assert "this one is a folder" in tp(*flags).err


def test_an_outage_is_not_taken_for_a_missing_file(fake_hub, tiny_model, tmp_path):
    fake_hub.push(files_of(tiny_model))
    fake_hub.failing.add("generation_config.json")
    with pytest.raises(InputError, match="answers with 503; try again later"):
        hub.fetch_tokenizer("someone/model", Context(tmp_path, tmp_path))
    fake_hub.failing.clear()
    assert (hub.fetch_tokenizer("someone/model", Context(tmp_path, tmp_path)) / "generation_config.json").exists()


def test_a_mirrors_bare_404_is_a_missing_file(fake_hub, tiny_model, tmp_path):
    files = files_of(tiny_model)
    del files["generation_config.json"]
    commit = fake_hub.push(files)
    fake_hub.is_mirror = True
    assert hub.fetch_model("someone/model", Context(tmp_path, tmp_path)).name == commit


def test_only_the_split_that_is_asked_for_is_prepared(tmp_path, monkeypatch):
    from pyarrow.parquet import read_table

    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", SUMS)
    (folder / "test.jsonl").write_text("{ not JSON")
    source = SourceConfig(dataset_name=str(folder), split="train[:5]")
    assert read_table(hosted.fetch(source, Context(tmp_path, tmp_path))).num_rows == 5


def test_a_data_set_that_was_downloaded_anew_is_taken_at_the_runs_commit(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    load, branches = datasets.load_dataset_builder, {None: "a" * 40}

    def builder(name, subset, revision, cache_dir):
        commit = branches.get(revision, revision)
        file = write_rows(tmp_path / f"{commit}.jsonl", [{"question": commit}])["data_path"]
        found = load("json", data_files=file, cache_dir=cache_dir)
        found.hash, found.repo_id = commit, name
        return found

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    source, new = SourceConfig(dataset_name="someone/set"), Context(tmp_path, tmp_path)
    first = hosted.fetch(source, new)
    content, pinned = first.read_bytes(), ((hosted.commit_key(source), hosted.saved_commit(first)),)
    first.unlink()
    branches[None] = "b" * 40
    assert hosted.fetch(source, new).read_bytes() != content
    assert hosted.fetch(source, Context(tmp_path, tmp_path, _commits=pinned)).read_bytes() == content


def test_the_manual(submit, tp, experiment):
    run = submit()
    for line in blocks("integrity.md", "sh")[0].splitlines():
        assert tp(*shlex.split(line.replace("my-run", run.id), comments=True)[1:]).code == 0
    experiment(*blocks("integrity.md", "yaml"), name="revised")
    assert tp("validate", "revised") == (0, "", "")
