"""Real checkpoints that are damaged, while they are written or later."""

import json
from pathlib import Path

import pytest

from tests.runs.test_checkpoints import flip
from tests.support.jobs import SUMS, merged, run_method, with_its_log, write_rows
from tp.errors import InputError, JobError
from tp.launch.dispatch import Dispatch
from tp.runs.checkpoints import Checkpoints
from tp.runs.digests import files_under, read_digest
from tp.runs.pins import Pins
from tp.runs.records import Attempt, History

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tiny_model, tmp_path):
    policy = {"model_name": str(tiny_model), "train_global_batch_size": 4, "optimizer": {"kwargs": {"lr": 1e-3}}}
    return {
        "policy": policy | {"megatron_cfg": {"scheduler": {"lr_decay_style": "linear", "lr_warmup_iters": 0}}},
        "data": {"train": write_rows(tmp_path / "sums.jsonl", SUMS)},
        "sft": {"max_num_steps": 3, "max_num_epochs": 9},
        "checkpointing": {"save_period": 1, "keep_top_k": None},
    }


def losses(logged):
    return {step: metrics["train/loss"] for step, metrics in logged.items()}


def test_a_run_goes_back_to_the_newest_sound_checkpoint(ranks, config, tmp_path):
    unbroken = ranks(2, run_method, "sft", tmp_path / "run", config)[0]
    latest = Checkpoints(tmp_path / "run").latest()
    names = set(files_under(latest.path)) - {"checkpoint.json"}
    assert latest.files == {name: read_digest(latest.path / name) for name in names}
    flip(latest.path / "tensors/__1_0.distcp", 5000)
    flip(latest.path.with_name("step_2") / "tensors/__0_0.distcp", 5000)
    again, log = ranks(2, with_its_log, "sft", tmp_path / "run", config)[0]
    assert "step_3/tensors/__1_0.distcp has other bytes than were written, so the run goes back to step 1" in log
    assert losses(again) == {step: losses(unbroken)[step] for step in (2, 3)}


def on_storage_that_flips_a_bit(*arguments):
    publish = Checkpoints.publish

    def flipping(checkpoints, step, *rest):
        publish(checkpoints, step, *rest)
        if step == 2:
            flip(checkpoints.folder / "step_2/tensors/__0_0.distcp", 5000)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "publish", flipping)
        return run_method(*arguments)


def test_nothing_is_pruned_for_a_successor_that_does_not_read_back(ranks, config, tmp_path):
    config = merged(config, {"checkpointing": {"keep_top_k": 1}})
    with pytest.raises(JobError, match="step 2 does not read back as it was written"):
        ranks(1, on_storage_that_flips_a_bit, "sft", tmp_path / "run", config)
    assert Checkpoints(tmp_path / "run").newest_sound().step == 1


@pytest.fixture
def run_dir(ranks, config, lab, experiment, tp, monkeypatch):
    monkeypatch.setattr(Dispatch, "queue", lambda *_, **__: None)
    experiment(method="sft").config_file.write_text(json.dumps(config))
    folder = Path(tp("submit", "x", "--profile", "local", "--json").json()["dir"])
    ranks(1, run_method, "sft", folder, config)
    History(attempts=(Attempt(launch=0, started=1, nodes="n", outcome="completed"),)).write(folder / "history.json")
    return folder


def test_damage_is_neither_exported_nor_started_from(run_dir, tp, ranks, config):
    flip(run_dir / "checkpoints/step_3/tensors/__0_0.distcp", 5000)
    (run_dir / "checkpoints/step_2/tensors/.metadata").write_bytes(b"cut")
    for step, words in ((3, "__0_0.distcp has other bytes"), (2, ".metadata has 3 bytes")):
        code, _, err = tp("export", "x", "--to", "out", "--step", step)
        assert (code, words in err, Path("out").exists()) == (2, True, False)
    assert ".metadata has 3 bytes" in tp("submit", "x", "--profile", "local", "--init-from", "x@2").err
    with pytest.raises(InputError, match="has other bytes"):
        ranks(1, run_method, "sft", run_dir.with_name("next"), config, init_from=run_dir / "checkpoints/step_3")
    assert tp("export", "x", "--to", "out", "--step", 1).code == 0
    queued = tp("eval", "x", "--profile", "local", "--step", 1, "--data", config["data"]["train"]["data_path"])
    assert queued.code == 0
    Checkpoints(run_dir).prune(0)
    assert [path.name for path in Checkpoints(run_dir).paths()] == ["step_1", "step_3"]


def test_an_extended_run_says_what_happens_to_its_rate(run_dir, tp, ranks, config):
    words = "decays over 8 steps and not 3, so it goes from 0.000333 at step 3 to 0.000625 at the next"
    assert words in tp("job", "resume", "x", "-s", "sft.max_num_steps=8", "--dry-run").err
    logged, log = ranks(1, with_its_log, "sft", run_dir, merged(config, {"sft": {"max_num_steps": 8}}))[0]
    assert words in log and logged[4]["train/lr"] == pytest.approx(0.000625)


def test_other_training_rows_are_taken_only_on_purpose(run_dir, tp, ranks, config):
    write_rows(Path(config["data"]["train"]["data_path"]), SUMS[1:])
    longer = merged(config, {"sft": {"max_num_steps": 4}})
    assert tp("job", "resume", "x", "-s", "sft.max_num_steps=4").code == 2
    assert tp("job", "resume", "x", "-s", "sft.max_num_steps=4", "--accept-changes").code == 0
    assert [change.what for change in Pins.of(run_dir).accepted] == ["the training data"]
    assert list(ranks(1, run_method, "sft", run_dir, longer)[0]) == [4]


def test_a_completed_run_resumes_to_replace_its_damaged_checkpoint(run_dir, tp):
    assert "has completed" in tp("job", "resume", "x", "--dry-run").err
    flip(run_dir / "checkpoints/step_3/tensors/__0_0.distcp", 5000)
    code, _, err = tp("job", "resume", "x", "--dry-run")
    assert code == 0 and "the run will go back to step 2" in err
