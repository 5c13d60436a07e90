"""Runs one of the repository's experiments here, for a benchmark, and leaves nothing behind."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tp.runs.metrics import read_metrics

Row = dict[str, Any]


def metrics_of(
    experiment: str, profile: str, settings: dict[str, Any], *more: str, until: Callable[[Row], bool] | None = None
) -> list[Row]:
    """With ``until``, the run is stopped at the first step of which that is true, which is then the last row."""
    with TemporaryDirectory(prefix="tp-benchmark-") as runs:
        place: dict[str, Any] = {"cwd": Path(__file__).parents[1], "env": os.environ | {"TP_RUNS_DIR": runs}}

        def tp(*arguments: str) -> str:
            done = subprocess.run([sys.executable, "-m", "tp", *arguments], **place, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stdout + done.stderr)
            return done.stdout

        flags = [f"--set={key}={value}" for key, value in ({"checkpointing.enabled": False} | settings).items()]
        submit = ["submit", experiment, "--profile", profile, "--wait", *flags, *more]
        if until is None:
            tp(*submit)
            return json.loads(tp("job", "metrics", experiment, "--json"))
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-m", "tp", *submit], **place, **quiet) as job:
            while job.poll() is None:
                time.sleep(1)
                if any(until(row) for file in Path(runs).glob("*/metrics.jsonl") for row in read_metrics(file.parent)):
                    tp("job", "stop", experiment, "--now")
                    job.wait()
        rows = json.loads(tp("job", "metrics", experiment, "--json"))
        return rows[: next((at for at, row in enumerate(rows, 1) if until(row)), None)]
