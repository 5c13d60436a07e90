"""Forecasts beside measured steps. It prints the tables of docs/forecast.md.

`python -m benchmarks.forecast` sets them beside published GPU steps. With GSM8K's train.jsonl as its argument, it runs
five jobs on this machine's CPU instead, each twice: the first run calibrates the forecast of the second.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Config = dict[str, Any]
ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 4
NEW_TOKENS = "policy.generation.max_new_tokens"
# Who, the model, the profile, prompts, samples, the most new tokens, their mean, and the seconds of a step.
PUBLISHED = [
    ("SkyRL", "Qwen/Qwen3.5-9B", "h100:8", 32, 8, 8192, None, 400.7),
    ("NeMo-RL 0.6", "Qwen/Qwen3-30B-A3B", "h100:32", 64, 32, 4096, 3203, 192),
    ("miles", "Qwen/Qwen3.5-27B", "h200:8", 32, 8, 8192, 4585, 724.5),
]


def tp(lab: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "tp", *map(str, arguments)]
    return subprocess.run(command, cwd=lab, check=True, stdout=subprocess.PIPE, text=True).stdout


def span(forecast: Config) -> str:
    return " to ".join(f"{end:.3g}" for end in forecast["step_s"])


def beside_published(lab: Path) -> None:
    tp(lab, "new", "grpo", "--method", "grpo")
    print("| Published by | Model | Profile | Samples | Mean response | Step, s | Forecast, s | Step over expected |")
    print("|---" * 8 + "|")
    for who, model, profile, prompts, samples, most, mean, seconds in PUBLISHED:
        settings = {"policy.max_total_sequence_length": most + 256, NEW_TOKENS: most, "grpo.max_num_steps": 100}
        settings |= {"grpo.num_prompts_per_step": prompts, "grpo.num_generations_per_prompt": samples}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        flags += ["--response-tokens", str(mean)] if mean else []
        plan = json.loads(tp(lab, "plan", "grpo", "--model", model, "--profile", profile, *flags, "--json"))
        forecast = plan["forecast"]
        low, high = forecast["step_s"]
        outcome = "inside" if low <= seconds <= high else "a miss"
        cells = [who, model.partition("/")[2], f"`{profile}`", f"{prompts} × {samples}"]
        cells += [f"{mean:,}" if mean else "not given", f"{seconds:.0f}", span(forecast)]
        print(f"| {' | '.join(cells)} | {seconds / forecast['expected']['step_s']:.1f}, {outcome} |")


def cpu_jobs(lab: Path, gsm8k: Path) -> list[tuple[str, str, str, Config, int | None]]:
    """Each one's title, method, profile, config and expected response."""
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()[:400]]

    def data(name: str, made: list[Config]) -> Config:
        (lab / name).write_text("".join(json.dumps(row) + "\n" for row in made))
        return {"train": {"data_path": name}}

    replies = [{"prompt": row["question"], "response": row["answer"]} for row in rows]
    long = [
        {"prompt": row["question"], "response": "\n".join(one["answer"] for one in rows[at : at + 8])}
        for at, row in enumerate(rows)
    ]
    pairs = [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        for row, other in zip(rows, reversed(rows), strict=True)
    ]
    (lab / "brevity.py").write_text("def reward(completion):\n    return -len(completion.text) / 500\n")
    lora = {"train_global_batch_size": 2, "lora_cfg": {"enabled": True}, "max_total_sequence_length": 2048}
    grpo = {
        "data": data("questions.jsonl", rows),
        "policy": {"max_total_sequence_length": 384, "generation": {"max_new_tokens": 64}},
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 4},
        "rewards": [{"name": str(lab / "brevity.py")}],
    }
    ppo = {
        "data": {"train": {"data_path": str(ROOT / "experiments/arithmetic/train.jsonl")}},
        "policy": {"max_total_sequence_length": 64, "generation": {"max_new_tokens": 12}},
        "ppo": {"num_prompts_per_step": 16},
    }
    sft = {"data": data("replies.jsonl", replies), "policy": {"train_global_batch_size": 8}}
    dpo = {"data": data("pairs.jsonl", pairs), "policy": {"train_global_batch_size": 4}}
    return [
        ("SFT, 8 short rows", "sft", "local:1", sft, None),
        ("SFT with LoRA, 2 long rows", "sft", "local:1", {"data": data("long.jsonl", long), "policy": lora}, None),
        ("DPO, 4 pairs on two ranks", "dpo", "local:2", dpo, None),
        ("GRPO, 2 × 4 samples of 64 tokens", "grpo", "local:1", grpo, 64),
        ("PPO, 16 sums", "ppo", "local:1", ppo, None),
    ]


def beside_cpu_runs(lab: Path, gsm8k: Path) -> None:
    print("| Job | Forecast, s | Measured, s | Calibrated, s | The next run, s | Error |")
    print("|---" * 6 + "|")
    for number, (title, method, profile, config, response) in enumerate(cpu_jobs(lab, gsm8k)):
        name = f"job{number}"
        tp(lab, "new", name, "--method", method)
        config["policy"]["model_name"] = MODEL
        config[method] = config.get(method, {}) | {"max_num_steps": STEPS}
        (lab / "experiments" / name / "config.yaml").write_text(
            json.dumps(config | {"checkpointing": {"enabled": False}})
        )
        figures = []
        for seed, expected in enumerate((["--response-tokens", response] if response else [], [])):
            tp(lab, "submit", name, "--profile", profile, "--wait", f"--set={method}.seed={seed}", *expected)
            status = json.loads(tp(lab, "job", "status", name, "--json"))
            figures.append((status["forecast"], status["measured"]["step_s"]))
        (first, measured), (calibrated, again) = figures
        predicted = calibrated["expected"]["step_s"]
        cells = [title, span(first), f"{measured:.3g}", f"{predicted:.3g}", f"{again:.3g}"]
        print(f"| {' | '.join(cells)} | {predicted / again - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        tp(Path(folder), "init")
        if sys.argv[1:]:
            beside_cpu_runs(Path(folder), Path(sys.argv[1]))
        else:
            beside_published(Path(folder))
