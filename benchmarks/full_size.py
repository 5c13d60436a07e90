"""`tp plan --verify` for the reference jobs: `python -m benchmarks.full_size`. It prints the table of docs/plan.md.

Arguments name the methods whose rows are wanted.
"""

import json
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from tp.plan.summary import in_words

PINNED = [f"policy.megatron_cfg.{key}" for key in ("tensor_model_parallel_size=8", "pipeline_model_parallel_size=4")]
YARN = [
    "policy.hf_config_overrides.max_position_embeddings=131072",
    "policy.hf_config_overrides.rope_scaling={rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}",
]
GRPO_JOBS = [
    *(("Qwen/Qwen3.5-9B", "h200:8", length, []) for length in (1024, 16384)),
    *(("Qwen/Qwen3-30B-A3B", "h200:32", length, []) for length in (1024, 16384, 65536)),
    *(("meta-llama/Llama-3.1-70B", "h200:64", length, PINNED) for length in (1024, 8192)),
    ("Qwen/Qwen3-32B", "h200:32", 131072, YARN),
    ("Qwen/Qwen3.5-35B-A3B", "h200:16", 16384, []),
    ("openai/gpt-oss-20b", "h200:16", 16384, []),
    ("mistralai/Mistral-7B-Instruct-v0.3", "h200:8", 16384, []),
    ("allenai/Olmo-3-7B-Instruct", "h200:8", 16384, []),
    ("zai-org/GLM-4.5-Air", "h200:32", 16384, []),
    ("zai-org/GLM-4.7-Flash", "h200:16", 16384, []),
    ("google/gemma-4-26B-A4B-it", "h200:16", 16384, []),
]
JOBS = [
    *(("grpo", *job) for job in GRPO_JOBS),
    ("ppo", "Qwen/Qwen3-8B", "h200:8", 8192, []),
    ("distillation", "Qwen/Qwen3-8B", "h200:8", 8192, ["teacher.model_name=Qwen/Qwen3-32B"]),
    ("sft", "deepseek-ai/DeepSeek-V3", "h200:256", 8192, []),
    ("rm", "Qwen/Qwen3-8B", "h200:8", 8192, []),
]


def main(lab: str, methods: list[str]) -> None:
    def tp(*arguments: str) -> str:
        return subprocess.run(
            [sys.executable, "-m", "tp", *arguments], cwd=lab, check=True, stdout=subprocess.PIPE
        ).stdout

    tp("init")
    for method in dict.fromkeys(method for method, *_ in JOBS):
        tp("new", method, "--method", method)
    print("| Method | Model | Profile | Length | Layout | Ranks run | Peak | Planned | Left | Collectives | Seconds |")
    print("|---" * 11 + "|")
    for method, model, profile, length, pins in JOBS:
        if methods and method not in methods:
            continue
        settings = [f"--set={one}" for one in (f"policy.max_total_sequence_length={length}", *pins)]
        began = time.monotonic()
        plan = json.loads(tp("plan", method, "--model", model, "--profile", profile, *settings, "--verify", "--json"))
        found, recomputed = plan["verified"], plan["settings"]["policy.megatron_cfg.activation_checkpointing"]
        layout = in_words(plan["layout"]) + ", recomputed" * recomputed
        cells = [f"`{method}`", model.partition("/")[2], f"`{profile}`", f"{length:,}", layout]
        cells += [str(len(found["ranks"])), *(f"{found[f'{name}_gib']:.1f}" for name in ("peak", "planned", "left"))]
        cells += ["match" if found["collectives_match"] else "differ", f"{time.monotonic() - began:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(folder, sys.argv[1:])
