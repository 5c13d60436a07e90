"""Runs one of the repository's experiments here, for a benchmark, and leaves nothing behind."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tp.runs.metrics import read_metrics

Row = dict[str, Any]


@dataclass(frozen=True)
class Lab:
    """The repository, with its runs in another folder."""

    runs: Path

    @property
    def place(self) -> dict[str, Any]:
        return {"cwd": Path(__file__).parents[1], "env": os.environ | {"TP_RUNS_DIR": str(self.runs)}}

    def tp(self, *arguments: str) -> str:
        done = subprocess.run([sys.executable, "-m", "tp", *arguments], **self.place, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return done.stdout


@contextmanager
def scratch_lab() -> Iterator[Lab]:
    with TemporaryDirectory(prefix="tp-benchmark-") as runs:
        yield Lab(Path(runs))


def metrics_of(
    experiment: str, profile: str, settings: dict[str, Any], *more: str, until: Callable[[Row], bool] | None = None
) -> list[Row]:
    """With ``until``, the run is stopped at the first step of which that is true, which is then the last row."""
    with scratch_lab() as lab:
        tp = lab.tp
        flags = [f"--set={key}={value}" for key, value in ({"checkpointing.enabled": False} | settings).items()]
        submit = ["submit", experiment, "--profile", profile, "--wait", *flags, *more]
        if until is None:
            tp(*submit)
            return json.loads(tp("job", "metrics", experiment, "--json"))
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-m", "tp", *submit], **lab.place, **quiet) as job:
            while job.poll() is None:
                time.sleep(1)
                if any(until(row) for file in lab.runs.glob("*/metrics.jsonl") for row in read_metrics(file.parent)):
                    tp("job", "stop", experiment, "--now")
                    job.wait()
        rows = json.loads(tp("job", "metrics", experiment, "--json"))
        return rows[: next((at for at, row in enumerate(rows, 1) if until(row)), None)]
