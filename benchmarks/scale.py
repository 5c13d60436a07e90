"""A GRPO step with ten times the prompts: ``python -m benchmarks.scale``.

The targets are at most 12 times the time and 1.5 times the peak memory. A KL term keeps any group from being skipped.
"""

import sys

from benchmarks.runs import metrics_of

TIME, MEMORY = 12, 1.5


def main() -> int:
    steps = []
    for prompts in (4, 40):
        settings = {"grpo.num_prompts_per_step": prompts, "grpo.kl_coef": 0.01, "grpo.max_num_steps": 2}
        settings |= {"grpo.val_at_start": False, "grpo.val_at_end": False}
        steps.append(last := metrics_of("arithmetic", "local:1", settings, *sys.argv[1:])[-1])
        print(f"{prompts} prompts: {last['perf/step_s']:.1f} s, {last['perf/peak_memory_gib']:.2f} GiB", flush=True)
    time, memory = (steps[1][name] / steps[0][name] for name in ("perf/step_s", "perf/peak_memory_gib"))
    print(f"{time:.1f} times the time, {memory:.2f} times the memory")
    return int(time > TIME or memory > MEMORY)


if __name__ == "__main__":
    sys.exit(main())
