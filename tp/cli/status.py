"""What `tp job ls` and `tp job status` print."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from operator import mul
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from tp.cli.forecast import as_json as forecast_as_json
from tp.cli.forecast import beside_facts
from tp.cli.live import headline
from tp.cli.terminal import cell, metric_cell, print_fields, print_json, print_table
from tp.cluster.durations import in_words
from tp.errors import InputError
from tp.launch.calibration import timed_steps
from tp.plan.summary import in_words as layout_in_words
from tp.plan.workload import GIB
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.cleanup import bytes_under
from tp.runs.init_from import initial_weights
from tp.runs.metrics import read_alerts, read_metrics
from tp.runs.pins import Pins
from tp.runs.run import Run
from tp.runs.status import Status, current_attempt, status, statuses
from tp.runs.store import Sweep
from tp.runs.versions import Versions

_MAIN_SOFTWARE = ("tp", "torch", "megatron-core", "vllm")


def summary(run: Run, found: Status) -> dict[str, Any]:
    head = {"run": run.id, "state": found.state, "reason": found.reason, "dir": str(run.dir)}
    if found.damaged:
        return head
    record = run.record
    progress = run.progress()
    return head | {
        "job": run.launch.job,
        "cluster": run.launch.cluster,
        "experiment": record.experiment,
        "method": record.method,
        "project": record.project,
        "profile": run.launch.profile,
        "sweep": record.sweep,
        "created": record.created,
        "step": progress.step,
        "total_steps": progress.total,
        "objective": record.objective,
        "metrics": progress.latest,
        "alerts": [alert.kind for alert in progress.alerts or ()],
    }


def print_runs(rows: Sequence[dict[str, Any]]) -> None:
    def line(row: dict[str, Any]) -> list[Any]:
        step = row.get("step")
        total = row.get("total_steps")
        value = metric_cell(row.get("metrics", {}), row.get("objective", ""))
        alerts = ", ".join(row.get("alerts", ())).replace("_", " ")
        note = "; ".join(filter(None, [alerts and f"warning: {alerts}", row["reason"]]))
        return [
            row["run"],
            row["state"],
            row.get("profile"),
            row.get("job"),
            f"{step or 0}/{total}" if total else step,
            None if value is None else f"{row['objective']} {cell(value)}",
            in_words(time.time() - row["created"]) if "created" in row else None,
            note if len(note) <= 70 else note[:69] + "…",
        ]

    print_table(["RUN", "STATE", "PROFILE", "JOB", "STEP", "OBJECTIVE", "AGE", "NOTE"], map(line, rows))


def print_sweep(sweep: Sweep, as_json: bool) -> None:
    runs = sweep.runs()
    found = statuses(runs)
    rows = [summary(run, state) for run, state in zip(runs, found, strict=True)]
    counts = Counter(state.state for state in found)
    if as_json:
        states = {state.state for state in found if not state.pruned}
        overall = next((name for name in ("running", "pending", "failed", "stopped") if name in states), "completed")
        print_json({"sweep": sweep.id, "state": overall, "counts": counts, "runs": rows})
        return
    print_runs(rows)
    click.echo(", ".join(f"{count} {state}" for state, count in sorted(counts.items())))


def print_run(run: Run, name: str, as_json: bool) -> None:
    """``name`` is for the commands that it suggests."""
    found = status(run)
    details = summary(run, found) | ({} if found.damaged else _details(run, name, found))
    if as_json:
        print_json(details)
        return
    fields: list[tuple[str, str | None]] = [("run", run.id), ("state", found.state), ("reason", found.reason)]
    if not found.damaged:
        record = run.record
        launch = run.launch
        attempts = run.history().attempts
        cluster = f" on {launch.cluster}" if launch.cluster else ""
        place = f"Slurm job {launch.job}{cluster}" if launch.job else f"process {launch.pid} on {launch.host}"
        spent = sum(_seconds_on_nodes(run))
        facts, so_far = details["measured"], found.state != "completed"
        earlier = [f"{_moment(attempt.started)}  {attempt.reason or attempt.outcome or 'lost'}" for attempt in attempts]
        steps = details["checkpoints"]
        parent = details["init_from"]
        versions = details["versions"]
        fields += [
            ("experiment", f"{record.experiment} ({record.method})"),
            ("swept", " ".join(f"{key}={value}" for key, value in record.varied.items())),
            ("profile", f"{launch.profile}, {place}" if launch.job or launch.pid else launch.profile),
            ("nodes", attempts[-1].nodes if attempts else None),
            ("layout", details["layout"] and layout_in_words(details["layout"])),
            ("memory", ", ".join(f"{kind} {gib:.1f} GiB" for kind, gib in details["memory_gib"].items() if gib)),
            ("submitted", _moment(record.created) + (f", ran for {in_words(spent)}" if attempts else "")),
            ("progress", headline(run.progress(), record.objective, running=found.state == "running")),
            *(("warning", warning) for warning in details["warnings"]),
            (
                "forecast",
                beside_facts(launch.forecast, facts, launch.device, so_far=so_far) if launch.forecast else None,
            ),
            ("checkpoints", ("…, " if len(steps) > 10 else "") + ", ".join(map(str, steps[-10:]))),
            ("damaged", ", ".join(details["damaged_checkpoints"])),
            ("began from", parent and f"step {parent['step']} of {parent['run']}"),
            ("software", ", ".join(f"{one} {versions[one]}" for one in _MAIN_SOFTWARE if one in versions)),
            ("restarts", "\n".join(earlier[-6:-1])),
            ("traceback", "\n".join((details["traceback"] or "").splitlines()[-12:])),
            ("next", f"tp job logs {name}\ntp job resume {name}" if found.resumable else None),
        ]
    print_fields([*fields, ("folder", str(run.dir))])


def _details(run: Run, name: str, found: Status) -> dict[str, Any]:
    attempts = run.history().attempts
    failed = found.state == "failed"
    failure = run.attempt(len(attempts) - 1).first_failure() if failed and current_attempt(run) else None
    checkpoints = Checkpoints(run.dir)
    readable = checkpoints.readable()
    unreadable = sorted(set(checkpoints.paths()) - {checkpoint.path for checkpoint in readable})
    versions = Versions.latest(run)
    latest = run.progress().latest
    plan = run.launch.plan or {}
    predicted = latest.get("perf/predicted_memory_gib") or plan.get("memory_gib")
    return {
        "layout": plan.get("layout"),
        "memory_gib": {"peak": latest.get("perf/peak_memory_gib"), "predicted": predicted},
        "warnings": [alert.in_words(name) for alert in read_alerts(run)],
        "forecast": forecast_as_json(run.launch.forecast),
        "measured": _measured(run),
        "error": found.reason if failed else None,
        "traceback": failure.traceback if failure and failure.message in found.reason else None,
        "restarts": max(0, len(attempts) - 1),
        "attempts": [attempt.model_dump() for attempt in attempts],
        "checkpoints": [checkpoint.step for checkpoint in readable],
        "damaged_checkpoints": [path.name for path in unreadable + checkpoints.damaged()],
        "init_from": _parent(run),
        "inputs": {what: pin.model_dump() for what, pin in Pins.of(run.dir).inputs.items()},
        "versions": versions.by_name() if versions else {},
        "commit": run.record.commit,
    }


def _measured(run: Run) -> dict[str, float | None]:
    """By the keys of a forecast's JSON."""
    attempts, seconds = run.history().attempts, _seconds_on_nodes(run)
    rows = read_metrics(run.dir)
    steps = timed_steps(run, rows) or [row for row in rows if row.get("perf/step_s")]
    devices = [run.record.launches[attempt.launch].devices for attempt in attempts]
    facts = {
        "steps": run.progress().step,
        "step_s": fmean(row["perf/step_s"] for row in steps) if steps else None,
        "hours": sum(seconds) / 3600,
        "gpu_hours": sum(map(mul, seconds, devices)) / 3600,
        "requeues": len(attempts) - len({attempt.launch for attempt in attempts}),
        "disk_gib": bytes_under(run.dir) / GIB,
    }
    return facts if attempts else dict.fromkeys(facts)


def _seconds_on_nodes(run: Run) -> list[float]:
    """Of each attempt."""
    return [(one.ended or _last_seen(run, one.started)) - one.started for one in run.history().attempts]


def _parent(run: Run) -> dict[str, Any] | None:
    """The step is the run's own copy's. Until it has one, it is as it was asked for."""
    origin, weights = run.record.init_from, initial_weights(run)
    if origin is None or weights is None:
        return None
    step: int | str = origin.step
    with suppress(InputError):
        step = Checkpoint.read(weights).step
    return {"run": Path(origin.dir).name, "step": step}


def _last_seen(run: Run, started: float) -> float:
    """When an attempt that recorded no end was last alive: its nodes log until the next one starts."""
    later = [attempt.started for attempt in run.history().attempts if attempt.started > started]
    files = (run.log, *run.dir.glob("nodes/*.jsonl"))
    return min([*later, max([started, *(file.stat().st_mtime for file in files if file.exists())])])


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
