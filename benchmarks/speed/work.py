"""What both sides are given: the settings of each row of the table, and its data."""

import json
import os
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

FIELD_DATA = Path(os.environ.get("TP_FIELD_DATA") or Path(__file__).parents[3] / "shared/data")
GSM8K = FIELD_DATA / "gsm8k/train.jsonl"
INSTRUCTIONS = FIELD_DATA / "instructions/instruction-data-with-preference.json"


@dataclass(frozen=True)
class Work:
    name: str
    method: str
    batch: int
    """Rows of data in a step."""
    steps: int
    """The first is a warm-up."""
    repeats: int
    samples: int = 1
    new_tokens: int = 0
    kl: float = 0.0
    """The weight of the KL, or DPO's β. Above 0 there is a reference model."""
    length: int = 1024
    learning_rate: float = 1e-6
    weight_decay: float = 0.01
    long_tail: bool = False
    """Responses end by themselves, so sides are compared by tokens. tp also runs with partial rollouts."""


BRIEF = "\nAnswer in one sentence."
"""With a long tail it follows three questions of four, which then stand for the easy ones."""
# The weights hardly move, so whole and partial rollouts sample the same responses.
_LONG_TAIL: dict[str, Any] = {"long_tail": True, "learning_rate": 1e-12}
MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "Qwen/Qwen2.5-1.5B-Instruct"}
TABLE = {
    "cpu": [
        Work("grpo", "grpo", batch=4, steps=3, repeats=3, samples=8, new_tokens=64),
        Work("grpo-kl", "grpo", batch=4, steps=3, repeats=3, samples=8, new_tokens=64, kl=0.01),
        Work("grpo-tail", "grpo", batch=2, steps=12, repeats=3, samples=4, new_tokens=768, **_LONG_TAIL),
        Work("dpo", "dpo", batch=8, steps=3, repeats=3, kl=0.1),
        Work("sft", "sft", batch=16, steps=3, repeats=3),
    ],
    "cuda": [
        Work("grpo", "grpo", batch=32, steps=6, repeats=3, samples=8, new_tokens=512),
        Work("grpo-kl", "grpo", batch=32, steps=6, repeats=3, samples=8, new_tokens=512, kl=0.01),
        Work("grpo-tail", "grpo", batch=32, steps=12, repeats=3, samples=8, new_tokens=768, **_LONG_TAIL),
        Work("dpo", "dpo", batch=128, steps=8, repeats=3, kl=0.1),
        Work("sft", "sft", batch=128, steps=8, repeats=3),
    ],
}


@dataclass(frozen=True)
class Task:
    """One row of the table on this machine."""

    work: Work
    model: str
    data: str
    device: str


def write_rows(work: Work, source: Path | None, file: Path) -> None:
    """The first rows, as conversations. Each step's are in order of length, which leaves TRL the least padding."""
    instructions = cycle(["", BRIEF, BRIEF, BRIEF] if work.long_tail else [""])
    rows = [_row(work.method, record, next(instructions)) for record in _records(source)]
    wanted = work.steps * work.batch
    if len(rows) < wanted:
        raise SystemExit(f"{work.name} needs {wanted} rows, and {source or 'GSM8K'} has {len(rows)}; lower --steps")
    steps = [sorted(rows[at : at + work.batch], key=_characters) for at in range(0, wanted, work.batch)]
    file.write_text("".join(json.dumps(row) + "\n" for step in steps for row in step))


def _records(source: Path | None) -> list[dict[str, str]]:
    if source is None:
        from datasets import load_dataset

        try:
            return list(load_dataset("openai/gsm8k", "main", split="train"))
        except OSError:
            raise SystemExit(f"there is no {GSM8K}, and the Hub cannot be reached; give --gsm8k FILE") from None
    text = source.read_text(encoding="utf-8")
    return json.loads(text) if text.lstrip().startswith("[") else list(map(json.loads, text.strip().split("\n")))


def _row(method: str, record: dict[str, str], instruction: str) -> dict[str, Any]:
    prompt = record["question"] if method == "grpo" else f"{record['instruction']}\n\n{record['input']}".strip()
    replies = {"grpo": {}, "sft": {"completion": "output"}, "dpo": {"chosen": "chosen", "rejected": "rejected"}}[method]
    row = {name: [{"role": "assistant", "content": record[column]}] for name, column in replies.items()}
    return {"prompt": [{"role": "user", "content": prompt + instruction}], **row}


def _characters(row: dict[str, Any]) -> int:
    prompt, *replies = (len(messages[0]["content"]) for messages in row.values())
    return prompt + max(replies, default=0)
