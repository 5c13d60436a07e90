"""Times a sweep of 1,000 GRPO variants, and `tp job ls` over its runs.

    python benchmarks/sweep.py MODEL_FOLDER

It needs a Slurm to talk to, such as tests/slurm-sandbox. The jobs are held, and cancelled at the end.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def tp(lab: Path, *arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "tp", *arguments], cwd=lab, stdout=subprocess.PIPE, text=True, check=True
    )
    return time.perf_counter() - start, done.stdout


def count_slurm_calls(folder: Path) -> Path:
    """Puts commands on PATH that note each call and pass it on."""
    folder.mkdir()
    for name in ("squeue", "sacct", "scontrol", "sinfo"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} >>{folder}/calls\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    return folder / "calls"


def main(model: Path, lab: Path) -> None:
    os.environ.pop("TP_RUNS_DIR", None)
    tp(lab, "init")
    tp(lab, "new", "x", "--method", "grpo")
    (lab / "profiles/held.yaml").write_text("inherits: cpu\nsbatch: [--hold]\n")
    rows = (json.dumps({"prompt": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(1000))
    (lab / "sums.jsonl").write_text("\n".join(rows))
    inputs = ("--profile", "held", "--model", str(model), "--train-data", "sums.jsonl")
    axis = ("-g", "policy.optimizer.kwargs.lr=loguniform(1e-7,1e-5)", "--random", "1000")
    seconds, out = tp(lab, "sweep", "x", *inputs, *axis, "--json")
    try:
        print(f"tp sweep, 1,000 variants: {seconds:.2f} s")
        calls = count_slurm_calls(lab / "bin")
        listing = sorted(tp(lab, "job", "ls")[0] for _ in range(5))[2]
        print(
            f"tp job ls, 1,000 runs: {listing:.2f} s (median of 5), {len(calls.read_text().split()) / 5:g} Slurm calls"
        )
    finally:
        subprocess.run(["scancel", *json.loads(out)["jobs"]], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
