"""Times the refusal of Llama-3.1-70B on one H200 (target: 1 s), and sets the planner beside published figures."""

import statistics
import subprocess
import sys
import tempfile
import time

from tp.models.shapes import shipped_shape
from tp.plan.search import plan
from tp.plan.workload import GIB, Hardware, Workload

TARGET_SECONDS = 1.0
# From comments in the Megatron examples of modelscope/ms-swift: model, job, GPUs, layout, tokens, and GiB.
PUBLISHED = [
    ("Qwen/Qwen2.5-7B", "SFT", 4, {"tp": 4}, 32768, 50e9 / GIB),
    ("Qwen/Qwen3-30B-A3B", "SFT", 16, {"pp": 2, "ep": 8}, 8192, 60),
    ("Qwen/Qwen3-4B", "DPO", 4, {"tp": 4}, 8192, 28),
    ("Qwen/Qwen2.5-72B", "SFT, optimizer on the CPU", 8, {"tp": 8}, 8192, 65),
]


def compare() -> None:
    print("| Job | GPUs | Layout | Tokens | Published | Planned | Miss |\n" + "|---" * 7 + "|")
    for name, job, devices, sizes, length, published in PUBLISHED:
        pins = {"tp": 1, "pp": 1, "ep": 1, "recompute": True, "tokens": length} | sizes
        pairs = {"together": 2, "reference": True} if job == "DPO" else {}
        work = Workload(shape=shipped_shape(name), length=length, pins=pins, **pairs)
        found = plan(work, Hardware(device="cuda", devices=devices, per_node=min(devices, 8), memory=80 * GIB))
        parts = found.fullest[1]["train"]
        total = (sum(parts.values()) - parts["optimizer"] * ("CPU" in job)) / GIB
        layout = ", ".join(f"{kind.upper()} {size}" for kind, size in sizes.items())
        cells = [f"{name.partition('/')[2]}, {job}", devices, layout, f"{length:,}", f"{published:.0f}", f"{total:.0f}"]
        print("|", " | ".join(map(str, cells)), f"| {total / published - 1:+.0%} |")


def refusal() -> float:
    with tempfile.TemporaryDirectory() as lab:

        def tp(command: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                [sys.executable, "-m", "tp", *command.split()], cwd=lab, capture_output=True, text=True
            )

        tp("init").check_returncode()
        tp("new x --method grpo").check_returncode()
        times = []
        for _ in range(7):
            start = time.perf_counter()
            done = tp("validate x --profile h200:1 --model meta-llama/Llama-3.1-70B-Instruct")
            times.append(time.perf_counter() - start)
            assert done.returncode == 2 and "the smallest that fits is h200:" in done.stderr, done.stderr
    print(f"\n{done.stderr}refused in {statistics.median(times):.2f} s, the median of {len(times)}")
    return statistics.median(times)


if __name__ == "__main__":
    compare()
    sys.exit(refusal() > TARGET_SECONDS)
