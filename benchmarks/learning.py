"""Whether stale samples cost the arithmetic example more than they gain: ``python -m benchmarks.learning``.

It times the steps until validation accuracy first reaches 0.7, with each kind of rollout on the same cores and over
three seeds. The target is at most a tenth longer than with synchronous rollouts. Arguments go to ``tp submit``.
"""

import sys
from statistics import fmean

from benchmarks.runs import metrics_of

TARGET = 1.1
ACCURACY = 0.7
SEEDS = (1, 2, 3)
# The example validates before its first step, which keeps a pool's start-up out of that step.
SETTINGS = {"grpo.max_num_steps": 40, "grpo.val_period": 1}
POOL = "train=local:1,rollout=local:1"
KINDS = {
    "synchronous": ("local:1", {}),
    "partial": ("local:1", {"grpo.partial_rollouts.enabled": True}),
    "synchronous pool": (POOL, {}),
    "asynchronous": (POOL, {"grpo.async_grpo.enabled": True}),
}
COMPARED = (("partial", "synchronous"), ("asynchronous", "synchronous pool"), ("asynchronous", "synchronous"))


def has_learned(row: dict[str, float]) -> bool:
    return (row.get("val/accuracy") or 0) >= ACCURACY


def main() -> int:
    steps: dict[str, list[float]] = {kind: [] for kind in KINDS}
    whole: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for seed in SEEDS:
        for kind, (profile, own) in KINDS.items():
            settings = SETTINGS | own | {"grpo.seed": seed}
            _, *rows = metrics_of("arithmetic", profile, settings, *sys.argv[1:], until=has_learned)
            if not has_learned(rows[-1]):
                raise SystemExit(f"{kind} rollouts with seed {seed} did not reach {ACCURACY} in {len(rows)} steps")
            steps[kind].append(sum(row["perf/step_s"] for row in rows))
            whole[kind].append(steps[kind][-1] + sum(row["perf/validation_s"] for row in rows))
            age = fmean(row["train/token_age"] for row in rows)
            times = f"{steps[kind][-1]:.0f} s, and {whole[kind][-1]:.0f} s with validation"
            print(f"{kind}, seed {seed}: {len(rows)} steps, {times}; mean age {age:.2f}", flush=True)
    missed = False
    # A pool samples during validation too, which flatters its steps. So both times are given.
    for name, seconds in (("steps", steps), ("with validation", whole)):
        for kind, base in COMPARED:
            ratios = [ours / theirs for ours, theirs in zip(seconds[kind], seconds[base], strict=True)]
            overall = sum(seconds[kind]) / sum(seconds[base])
            by_seed = f"{min(ratios):.2f} to {max(ratios):.2f} by seed"
            print(f"{kind} against {base}, {name}: {overall:.2f} times as long ({by_seed})")
            missed |= overall > TARGET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
