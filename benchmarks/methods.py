"""Whether PPO, distillation and a reward model learn, with SmolLM2-135M: ``python -m benchmarks.methods PAIRS``.

PAIRS is a file of preference pairs. More arguments name the parts to run: ``ppo``, ``distillation`` or ``rm``.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import Lab, scratch_lab

GAIN = 0.3
PAIR_ACCURACY = 0.7
Result = tuple[str, bool]
"""A line to print, and whether it meets its target."""


def trained(lab: Lab, experiment: str, *flags: str) -> list[dict[str, float]]:
    lab.tp("submit", experiment, "--profile", "local:1", "--wait", *flags)
    return json.loads(lab.tp("job", "metrics", experiment, "--json"))


def gain(name: str, before: float, after: float) -> Result:
    return f"{name}: accuracy from {before:.2f} to {after:.2f}", after - before >= GAIN


def ppo(lab: Lab, pairs: str) -> Iterator[Result]:
    first, *_, last = trained(lab, "arithmetic-ppo", "--set=checkpointing.enabled=false")
    yield gain("PPO", first["val/accuracy"], last["val/accuracy"])


def distillation(lab: Lab, pairs: str) -> Iterator[Result]:
    """The runs have no reward. `tp eval` measures them afterwards."""
    teacher = lab.runs / "teacher"
    accuracy = trained(lab, "arithmetic")[-1]["val/accuracy"]
    lab.tp("export", "arithmetic", "--to", str(teacher))
    yield f"the teacher, by GRPO: accuracy {accuracy:.2f}", True
    for form, k in (("the top 64", "64"), ("the sampled token", "null")):
        settings = (f"--set=teacher.model_name={teacher}", f"--set=distillation.topk_logits_k={k}")
        trained(lab, "arithmetic-distillation", *settings)
        lab.tp("eval", "arithmetic-distillation", "--base", "--profile", "local:1", "--wait")
        [found] = json.loads(lab.tp("job", "metrics", "eval", "--json"))
        yield gain(f"distillation on {form}", found["eval/base/accuracy"], found["eval/accuracy"])


def rm(lab: Lab, pairs: str) -> Iterator[Result]:
    last = trained(lab, "reward-model", "--train-data", pairs, "--set=checkpointing.enabled=false")[-1]
    accuracy = last["val/accuracy"]
    yield f"reward model: accuracy {accuracy:.2f} on held-out pairs", accuracy >= PAIR_ACCURACY


def main(pairs: str, *chosen: str) -> int:
    missed = False
    for part in (ppo, distillation, rm):
        if chosen and part.__name__ not in chosen:
            continue
        with scratch_lab() as lab:
            for line, met in part(lab, str(Path(pairs).resolve())):
                print(line if met else f"{line}, which misses its target", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
