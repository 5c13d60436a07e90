"""Runs one of the repository's experiments here, for a benchmark, and leaves nothing behind."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def metrics_of(experiment: str, profile: str, settings: dict[str, object], *more: str) -> list[dict[str, float]]:
    with TemporaryDirectory(prefix="tp-benchmark-") as runs:

        def tp(*arguments: str) -> str:
            place = {"cwd": Path(__file__).parents[1], "env": os.environ | {"TP_RUNS_DIR": runs}}
            done = subprocess.run([sys.executable, "-m", "tp", *arguments], **place, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stdout + done.stderr)
            return done.stdout

        flags = [f"--set={key}={value}" for key, value in ({"checkpointing.enabled": False} | settings).items()]
        tp("submit", experiment, "--profile", profile, "--wait", *flags, *more)
        return json.loads(tp("job", "metrics", experiment, "--json"))
