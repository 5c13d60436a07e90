"""GRPO on GSM8K across time limits: `python -m benchmarks.time_limit FILE`, where Slurm's commands are on PATH.

SmolLM2-135M trains on two CPU ranks in bfloat16, with tp's defaults. A step takes longer than the profile's warning,
and no periodic checkpoint is due. FILE is GSM8K's train.jsonl.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

STEPS = 8
PROFILE = {"inherits": "cpu", "cpus_per_device": 1, "time": "4m", "warning": "10s"}
CONFIG = {
    "policy": {
        "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "precision": "bfloat16",
        "max_total_sequence_length": 384,
        "generation": {"max_new_tokens": 128},
    },
    "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 4, "max_num_steps": STEPS},
    # So small a model seldom finds the answer. Shorter responses earn more, so that each step has a gradient.
    "rewards": [{"name": "math"}, {"name": "brevity.py", "weight": 0.1}],
    "checkpointing": {"save_period": 1000},
}


def main(data: Path, lab: Path) -> None:
    def tp(*arguments: str) -> str:
        command = [sys.executable, "-m", "tp", *arguments]
        return subprocess.run(command, cwd=lab, check=True, stdout=subprocess.PIPE, text=True).stdout

    tp("init")
    tp("new", "gsm8k", "--method", "grpo")
    (lab / "profiles/curt.yaml").write_text(json.dumps(PROFILE))
    (lab / "experiments/gsm8k/config.yaml").write_text(
        json.dumps(CONFIG | {"data": {"train": {"data_path": str(data)}}})
    )
    (lab / "experiments/gsm8k/brevity.py").write_text(
        "def reward(completion):\n    return -len(completion.text) / 500\n"
    )
    tp("submit", "gsm8k", "--profile", "curt:2", "--wait")
    print(log := tp("job", "logs", "gsm8k"))
    taken = [int(step) for step in re.findall(r"\d step (\d+)/", log)]
    if taken != list(range(1, STEPS + 1)):
        raise SystemExit(f"the steps taken were {taken}")
    print(f"Each of the {STEPS} steps was taken once, in {log.count(' starts on ')} attempts. The run is in {lab}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(mkdtemp(prefix="tp-time-limit-")))
