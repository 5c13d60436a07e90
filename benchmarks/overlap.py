"""Asynchronous GRPO against the synchronous pool, on the arithmetic example: ``python -m benchmarks.overlap``.

Trainer and sampler have a rank each, with half of the cores. The target is 1.5 times the steps an hour, where sampling
takes as long as training. Arguments go to ``tp submit``.
"""

import sys
from statistics import fmean

from benchmarks.runs import metrics_of

TARGET = 1.5
SETTINGS = {
    "grpo.max_num_steps": 12,
    "grpo.val_period": 0,
    # The two runs learn differently, and would skip different groups. This breaks ties, too weakly to teach anything.
    "rewards": "[{name: math}, {name: benchmarks/tiebreak.py, weight: 1.0e-9}]",
    # Sorting for top-p brings sampling up to the time of training.
    "policy.generation.top_p": 0.99,
}
SHOWN = ("step_s", "weights_s", "sample_s", "train_s", "tokens")


def main() -> int:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for overlapped in (False, True, True, False):  # so that a drift in the machine's speed favours neither
        settings = SETTINGS | {"grpo.async_grpo.enabled": overlapped}
        rows = metrics_of("arithmetic", "train=local:1,rollout=local:1", settings, *sys.argv[1:])
        timed = rows[2:-1]  # the first step has nothing to overlap with, and the last starts no rollout
        means = {name: fmean(row[f"perf/{name}"] for row in timed) for name in SHOWN}
        seconds[overlapped].append(means["step_s"])
        figures = ", ".join(f"{name} {value:.2f}" for name, value in means.items())
        learned = f"accuracy {rows[0]['val/accuracy']:.3f} to {rows[-1]['val/accuracy']:.3f}"
        print(f"{'asynchronous' if overlapped else 'synchronous'}: {figures}; {learned}", flush=True)
    pairs = [slow / fast for slow in seconds[False] for fast in seconds[True]]
    ratio = fmean(seconds[False]) / fmean(seconds[True])
    print(f"{ratio:.2f} times as fast ({min(pairs):.2f} to {max(pairs):.2f})")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
