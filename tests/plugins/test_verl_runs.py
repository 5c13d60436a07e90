"""What verl/grpo does around verl: its checkpoints, the run's length, and what it needs of a node."""

import json
from types import SimpleNamespace

import pytest
from tp_verl.checkpoints import VerlCheckpoints
from tp_verl.config import VerlConfig
from tp_verl.loop import require_last_step
from tp_verl.needs import require_flash_attention, reserved_cpus

from tests.methods.test_grpo_settings import locked_to
from tests.support.jobs import SUMS, write_rows
from tp import Job
from tp.errors import JobError
from tp.lab.resolve import resolve
from tp.runs.checkpoints import Checkpoints

MARKER = "latest_checkpointed_iteration.txt"


def config(**more):
    return VerlConfig(data={"train_files": "rows.jsonl"}, actor_rollout_ref={"model": {"path": "a/b"}}, **more)


@pytest.fixture
def verl(tmp_path):
    """Saves as verl 0.9.0 does. Each ``attempt`` knows nothing of those before."""
    folder = tmp_path / "verl"
    folder.mkdir()

    def save(step, whole=True):
        (folder / f"global_step_{step}/actor").mkdir(parents=True)
        (folder / f"global_step_{step}/actor/model.pt").write_text(f"weights {step}")
        if whole:
            (folder / MARKER).write_text(str(step))

    def resumes_from():
        return (folder / f"global_step_{(folder / MARKER).read_text()}/actor/model.pt").read_text()

    def on_disk():
        return sorted(file.read_text() for file in tmp_path.rglob("model.pt"))

    def attempt():
        return VerlCheckpoints(tmp_path, folder, keep=2)

    return SimpleNamespace(folder=folder, save=save, resumes_from=resumes_from, on_disk=on_disk, attempt=attempt)


def test_checkpoints_of_earlier_attempts_are_pruned(verl):
    for step in range(1, 5):
        attempt = verl.attempt()
        assert attempt.resume() == (step - 1 or None)
        verl.save(step)
        attempt.publish()
    assert verl.on_disk() == ["weights 3", "weights 4"]
    assert sorted(path.name for path in verl.folder.glob("global_*")) == ["global_step_3", "global_step_4"]


def test_it_goes_back_past_a_damaged_checkpoint_and_one_that_was_cut_short(verl, capsys):
    for step in (1, 2):
        verl.save(step)
    verl.attempt().publish()
    verl.save(3, whole=False)
    (verl.folder / "global_step_2/actor/model.pt").write_text("weights X")
    attempt = verl.attempt()
    assert attempt.resume() == 1
    assert "step_2/verl/actor/model.pt" in capsys.readouterr().out
    assert verl.resumes_from() == "weights 1"
    for step in (2, 3):
        verl.save(step)
    attempt.publish()
    assert verl.attempt().resume() == 3


def test_a_kill_while_the_digests_are_computed_costs_no_checkpoint(verl, monkeypatch):
    verl.save(5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoints, "publish", lambda *_: 1 / 0)
        verl.attempt().publish()
    assert verl.attempt().resume() == 5
    assert verl.resumes_from() == "weights 5"


def test_a_run_of_the_released_plugin_goes_on_and_is_pruned(verl, tmp_path):
    for step in (1, 2):
        verl.save(step)
    (old := tmp_path / "checkpoints/step_2").mkdir(parents=True)
    (old / "verl").symlink_to("../../verl/global_step_2")
    (old / "checkpoint.json").write_text(json.dumps({"format": 1, "step": 2, "metrics": {}, "state": {}}))
    attempt = verl.attempt()
    assert attempt.resume() == 2
    assert verl.resumes_from() == "weights 2"
    for step in (3, 4):
        verl.save(step)
    attempt.publish()
    assert verl.on_disk() == ["weights 3", "weights 4"]


def test_the_steps_decide_the_length_unless_epochs_are_given(lab, experiment, tp):
    write_rows(lab.root / "rows.jsonl", SUMS)
    settings = {
        "data": {"train_files": "rows.jsonl", "train_batch_size": 4},
        "actor_rollout_ref": {"model": {"path": "Qwen/Qwen3-0.6B"}, "actor": {"ppo_mini_batch_size": 4}},
        "trainer": {"total_training_steps": 7},
    }
    made = experiment(method="verl/grpo")
    made.config_file.write_text(json.dumps(settings))
    assert resolve(made).config.epochs * 3 >= 7
    assert tp("validate", "x", "-s", "trainer.total_epochs=3").code == 0
    code, _, err = tp("validate", "x", "-s", "trainer.total_epochs=2")
    assert code == 2 and "ends the run at step 6" in err
    older = locked_to(made, "1.0")
    assert "ends the run at step 3" in tp("validate", "x").err
    assert resolve(older, overrides=["trainer.total_epochs=null"]).config.epochs == 7


def test_a_run_that_ends_early_has_not_completed(here, tmp_path):
    job = Job(config=config(overrides=["trainer.total_training_steps=3"]), context=here, dir=tmp_path)
    job.log(2, {"train/loss": 0})
    with pytest.raises(JobError, match=r"ended at step 2 of 3.*trainer\.total_epochs=null"):
        require_last_step(job)
    job.log(3, {"train/loss": 0})
    require_last_step(job)


def test_ray_counts_more_cpus_than_verl_holds():
    assert reserved_cpus(config(), gpus=1) > 9 + 3
    more = config(overrides=["transfer_queue.backend.SimpleStorage.num_data_storage_units=32"])
    assert reserved_cpus(more, gpus=8) > 33 + 24


def test_missing_flash_attention_is_named_before_ray_starts(monkeypatch):
    monkeypatch.setattr("tp_verl.needs.find_spec", lambda _: None)
    with pytest.raises(JobError, match="pip install --no-build-isolation flash-attn"):
        require_flash_attention(config())
    require_flash_attention(config(overrides=["+actor_rollout_ref.model.override_config.attn_implementation=sdpa"]))
