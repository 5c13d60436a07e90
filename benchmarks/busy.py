"""How much one other busy process slows a CPU step: `python -m benchmarks.busy [NAME=VALUE ...]`.

It runs the arithmetic example alone and beside a spinning process, with tp's settings and with OpenMP's own.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

TP = [sys.executable, "-m", "tp"]
SETTINGS = ["grpo.max_num_steps=4", "grpo.val_at_start=false", "grpo.val_at_end=false", "checkpointing.enabled=false"]
SPINNING = {"OMP_WAIT_POLICY": "", "GOMP_SPINCOUNT": "300000"}
"""libgomp's default."""


def step_seconds(variables: dict[str, str], busy: bool) -> float:
    with ExitStack() as stack:
        environment = os.environ | variables | {"TP_RUNS_DIR": stack.enter_context(TemporaryDirectory())}
        if busy:
            other = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            )
            stack.callback(other.kill)

        def tp(*arguments: str) -> str:
            root = Path(__file__).parents[1]
            return subprocess.run([*TP, *arguments], cwd=root, env=environment, check=True, capture_output=True).stdout

        tp("submit", "arithmetic", "--profile", "local:1", "--wait", *(f"--set={one}" for one in SETTINGS))
        return median(row["perf/step_s"] for row in json.loads(tp("job", "metrics", "arithmetic", "--json"))[1:])


if __name__ == "__main__":
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    for name, variables in ({"given": given} if given else {"tp": {}, "spinning threads": SPINNING}).items():
        alone, beside = step_seconds(variables, busy=False), step_seconds(variables, busy=True)
        print(f"{name}: {alone:.1f} s a step alone, {beside:.1f} s beside a busy process, {beside / alone:.2f} times")
