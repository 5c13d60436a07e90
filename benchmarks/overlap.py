"""Asynchronous GRPO against the synchronous pool, on the arithmetic example: ``python -m benchmarks.overlap``.

Trainer and sampler have a rank each, with half of the cores. The target is 1.5 times the steps an hour.
"""

import sys
from statistics import fmean

from benchmarks.runs import metrics_of

TARGET, STEPS = 1.5, 12


def main() -> int:
    seconds = {}
    for overlapped in (False, True):
        settings = {"grpo.async_grpo.enabled": overlapped, "grpo.max_num_steps": STEPS, "grpo.val_period": 0}
        rows = metrics_of("arithmetic", "train=local:1,rollout=local:1", settings, *sys.argv[1:])
        timed = rows[2:-1]  # the first step has nothing to overlap with, and the last starts no rollout
        means = {name: fmean(row[f"perf/{name}"] for row in timed) for name in ("step_s", "sample_s", "train_s")}
        means |= {name: fmean(row[f"perf/{name}"] for row in timed) for name in ("weights_s", "sampler_idle")}
        seconds[overlapped] = means["step_s"]
        figures = ", ".join(f"{name} {value:.2f}" for name, value in means.items())
        learned = f"accuracy {rows[0]['val/accuracy']:.3f} to {rows[-1]['val/accuracy']:.3f}"
        print(f"{'asynchronous' if overlapped else 'synchronous'}: {figures}; {learned}", flush=True)
    print(f"{(ratio := seconds[False] / seconds[True]):.2f} times as fast")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
