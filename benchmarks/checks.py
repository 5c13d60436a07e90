"""What the checks before the queue cost: `python -m benchmarks.checks`. It prints the table of docs/checks.md."""

import gzip
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 100_000
REPEATS = 3
CONFIG = f"""
policy: {{model_name: {MODEL}}}
data:
  train: {{data_path: train.jsonl}}
  validation: {{data_path: validation.jsonl}}
"""


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))


def seconds(lab: Path, *arguments: str, capped: bool = False) -> float:
    """A capped command must refuse its input, and any other must succeed."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        command = [sys.executable, "-m", "tp", *arguments]
        done = subprocess.run(command, cwd=lab, capture_output=True, preexec_fn=_cap_memory if capped else None)
        times.append(time.perf_counter() - began)
        if done.returncode != (2 if capped else 0):
            raise SystemExit(done.stderr.decode())
    return median(times)


def write_rows(file: Path, numbers: range) -> None:
    """As long as GSM8K's."""
    with file.open("w") as rows:
        for number in numbers:
            question = f"Anna has {number} apples, and buys one more at the market. " * 4
            answer = "She counts them all, one after the other. " * 7 + f"\n#### {number + 1}"
            rows.write(json.dumps({"question": question, "answer": answer}) + "\n")


def write_oversized(lab: Path) -> dict[str, str]:
    (lab / "long.csv").write_text("question,answer\n" + "x" * (65 << 20) + ",1\n")
    with gzip.open(lab / "long.jsonl.gz", "wb", compresslevel=1) as file:
        file.write(b'{"question": "')
        for _ in range(600):
            file.write(b"x" * 1_000_000)
    (lab / "wide.csv").write_text(",".join(["question", *map(str, range(19_999))]) + "\n" + "1," * 19_999 + "1\n")
    return {
        "A CSV line of 65 MiB": "long.csv",
        "A gzip with one line of 600 MB": "long.jsonl.gz",
        "A CSV of 20,000 columns": "wide.csv",
    }


def main(lab: Path) -> None:
    snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    for arguments in (["init"], ["new", "big", "--method", "grpo"]):
        subprocess.run([sys.executable, "-m", "tp", *arguments], cwd=lab, check=True, capture_output=True)
    folder = lab / "experiments/big"
    (folder / "config.yaml").write_text(CONFIG)
    write_rows(folder / "train.jsonl", range(ROWS))
    write_rows(folder / "validation.jsonl", range(ROWS, ROWS + 1000))
    dry = ["big", "--profile", "cpu", "--dry-run"]
    unchecked = seconds(lab, "submit", *dry, "--no-validate")
    checked = seconds(lab, "submit", *dry)
    swept = seconds(
        lab, "sweep", *dry, "-g", "grpo.seed=1,2,3,4", "-g", "policy.optimizer.kwargs.lr=1e-6,2e-6,4e-6,8e-6"
    )
    print("| Command | Seconds |\n|---|---|")
    print(f"| `tp submit --no-validate` | {unchecked:.1f} |")
    print(f"| `tp submit`, {ROWS:,} rows | {checked:.1f} ({checked - unchecked:.1f} more) |")
    print(f"| `tp sweep`, 16 variants | {swept:.1f} ({swept / checked:.2f}× one submission) |")
    for name, file in write_oversized(lab).items():
        print(f"| {name}, refused by `tp data` under a 1 GB cap | {seconds(lab, 'data', file, capped=True):.1f} |")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
