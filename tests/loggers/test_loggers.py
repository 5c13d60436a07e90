"""Real jobs with the real Weights & Biases, offline, and the real TensorBoard."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.fixtures.toy import until
from tp.cluster.slurm import call
from tp.extend import registry
from tp.node.logger_process import LoggerProcesses
from tp.runs.records import ConfigRecord


@pytest.fixture
def spy(toy, monkeypatch):
    folder = Path(__file__).parent / "spy"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    registry.forget()


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # Blocks of 32 KiB after a header of 7 bytes; in them, parts with a checksum, a length and a kind.
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def logs_ended(run, times):
    until(run.log.exists)
    until(lambda: sum(run.log.read_text().count(f" {word}") for word in ("completed\n", "failed: ")) >= times)


@pytest.mark.slow
def test_both_go_on_with_the_same_run_after_a_restart(toy, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": "f00d" * 10}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    switches = {"logger.wandb_enabled": True, "logger.tensorboard_enabled": True, "logger.wandb.tags": "[a]"}
    # It logs step 3 and fails there, with a checkpoint of step 2. So step 3 is taken twice, with other numbers.
    run = toy.submit("local", steps=4, fault="nan", **switches)
    logs_ended(run, 1)
    assert toy.ended(run).state == "failed"
    toy.json("job", "resume", run.id, "-s", "fault=none", "-s", "rate=10")
    logs_ended(run, 2)
    assert toy.weights(run) == [(1, 1), (2, 2), (3, 12), (4, 22)]
    assert "the logger" not in run.log.read_text()

    events = EventAccumulator(str(run.dir / "tensorboard")).Reload().Tensors("train/reward")
    assert [(event.step, make_ndarray(event.tensor_proto).item()) for event in events] == toy.weights(run)

    parts = [list(wandb_records(file)) for file in sorted(run.dir.glob("wandb/offline-run-*/*.wandb"))]
    first, second = (next(record.run for record in part if record.HasField("run")) for part in parts)
    assert first.run_id == second.run_id
    assert (second.display_name, second.project, list(second.tags)) == (run.id, "lab", ["a"])
    assert {item.key: item.value_json for item in second.config.update}["rate"] == "10.0"
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for part in parts
        for record in part
    ]
    sent = [(row["step"], row["train/reward"]) for row in rows if "train/reward" in row]
    assert sent == [(1, 1), (2, 2), (3, 3), (3, 12), (4, 22)]
    assert [record.exit.exit_code for part in parts for record in part if record.HasField("exit")] == [1, 0]
    assert not [file for file in run.dir.rglob("*") if file.is_file() and b"f00d" * 10 in file.read_bytes()]


@pytest.mark.slow
def test_a_failing_logger_never_stops_training_and_catches_up(toy, spy, monkeypatch):
    monkeypatch.setenv("SPY_API_KEY", "a-long-secret")
    run = toy.submit("local", steps=5000, hold=3, **{f"logger.{name}_enabled": True for name in ("flaky", "crashing")})
    until(lambda: run.log.exists() and "the logger flaky failed" in run.log.read_text())
    toy.reach(run, run.progress().step + 1)
    toy.json("job", "stop", run.id)
    log = until(lambda: " stopped: " in (text := run.log.read_text()) and text)
    assert "ConnectionError: $SPY_API_KEY was refused" in log and "the logger crashing crashed with status 7" in log
    assert (run.dir / "sent").read_text().split() == [*map(str, range(1, run.progress().step + 1)), "stopped"]


@pytest.mark.slow
def test_a_logger_that_hangs_is_ended(toy, spy, capsys):
    run = toy.submit("local")
    logs_ended(run, 1)
    inputs = run.launch.inputs | {"overrides": ["logger.hanging_enabled=true"]}
    run.save(run.record.but(launches=(run.launch.but(inputs=inputs),)))
    ConfigRecord(values={"logger": {"hanging_enabled": True, "flaky_enabled": False}}).write(run.dir / "config.json")
    forwarders = LoggerProcesses(run, 0)
    forwarders.start()
    hung = psutil.Process(int(until(lambda: (file := run.dir / "hung").exists() and file.read_text())))
    forwarders.finish("completed", time.monotonic() + 0.1)
    forwarders.end()
    assert capsys.readouterr().out == "tp: the logger hanging did not finish in time, and may lack the last steps\n"
    assert not hung.is_running()
    assert forwarders._processes["hanging"].returncode == -signal.SIGKILL


def test_loggers_are_validated_like_any_key(toy, spy, tp):
    assert tp("validate", "toy", "-s", "logger.flaky.fail_at=3").code == 0
    for setting, code, words in (
        ("logger.flaky.fail_at=soon", 2, "logger.flaky.fail_at"),
        ("logger.wanb_enabled=true", 2, "did you mean logger.wandb_enabled?"),
        ("logger.broken_enabled=true", 2, "for broken of the plugin spy, cannot be imported"),
        ("logger.lacking_enabled=true", 0, "run `pip install absent`"),
    ):
        result = tp("validate", "toy", "-s", setting)
        assert (result.code, words in result.err) == (code, True), result.err


@pytest.mark.slow
def test_the_manuals_examples(toy, tp, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/console.md").read_text()
    config, code = (manual.partition(f"```{language}\n")[2].partition("```")[0] for language in ("yaml", "python"))
    (info := tmp_path / "plugin/text-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: text\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tp]\ntext = text_logger\n")
    (info.parent / "text_logger.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    run = toy.submit("local", **{"logger.text_enabled": True})
    logs_ended(run, 1)
    assert (run.dir / "metrics.txt").read_text().endswith("3 {'val/accuracy': 3.0}\n")
    (toy.root / "experiments/toy/config.yaml").write_text(config)
    assert tp("config", "toy", "--json").json()["logger"]["wandb"]["mode"] == "offline"


@pytest.mark.slow
@pytest.mark.slurm
def test_a_requeue_on_slurm_loses_no_step_and_repeats_none(slurm, toy, spy):
    run = toy.submit("cpu", steps=400, hold=2, **{"logger.flaky_enabled": True, "logger.flaky.fail_at": -1})
    until((run.dir / "sent").exists)
    call("scancel", "--batch", "--signal=USR2", run.launch.job)
    until(lambda: len(run.history().attempts) > 1)
    (run.dir / "go").touch()
    logs_ended(run, 1)
    sent = (run.dir / "sent").read_text().split()
    assert sent.pop(run.history().attempts[1].checkpoint) == "requeued"
    assert sent == [*map(str, range(1, 401)), "completed"]
