"""Times `tp validate` in a fresh lab, from the start of the process to its end. The target is 0.7 s."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time

REPEATS = 15
TARGET_SECONDS = 0.7


def tp(lab: str, *arguments: str) -> tuple[float, float]:
    """Seconds on the clock and on the processor."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-m", "tp", *arguments], cwd=lab, check=True, stdout=subprocess.DEVNULL)
    elapsed, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return elapsed, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    slowest = 0.0
    with tempfile.TemporaryDirectory() as lab:
        tp(lab, "init")
        tp(lab, "new", "x", "--method", "grpo")
        for command in ("validate x", "validate x --profile h200:16 -s grpo.kl_coef=0.01"):
            clock, processor = zip(*(tp(lab, *command.split()) for _ in range(REPEATS)), strict=True)
            median = statistics.median(clock)
            print(f"tp {command}: median {median:.2f} s ({statistics.median(processor):.2f} s of CPU), {REPEATS} runs")
            slowest = max(slowest, median)
    return int(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
