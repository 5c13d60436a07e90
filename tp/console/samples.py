"""Sample completions and games, grouped by their prompt: those of one run, or of several side by side."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tp.console.files import read
from tp.runs.files import read_lines
from tp.runs.metrics import sample_steps
from tp.runs.run import Run

_LOOK_BACK = range(10, 200)
"""How many steps' samples a comparison reads of a run: at least a few, and then on to the last validation."""

_LONG = 60


@dataclass(frozen=True)
class ShownTurn:
    role: str
    text: Any
    labels: Mapping[str, Any]


@dataclass(frozen=True)
class ShownSample:
    step: int
    split: str
    prompt: list[ShownTurn]
    key: str
    """Equal where the prompts are."""
    reward: float | None
    answer: Any
    error: Any
    turns: list[ShownTurn]
    labels: Mapping[str, Any]


def steps_of(run: Run) -> list[int]:
    return read(run, run.dir / "samples", _steps)


def samples_at(run: Run, step: int) -> list[ShownSample]:
    return read(run, run.dir / "samples" / f"step_{step}.jsonl", _samples)


def by_prompt(samples: Sequence[ShownSample]) -> list[list[ShownSample]]:
    """Validation comes before training."""
    groups: dict[tuple[str, str], list[ShownSample]] = {}
    for sample in samples:
        groups.setdefault((sample.split, sample.key), []).append(sample)
    return sorted(groups.values(), key=lambda group: group[0].split == "train")


def side_by_side(runs: Sequence[Run], until: int | None) -> list[list[ShownSample | None]]:
    """For each prompt that two or more of the runs answered, each run's latest answer up to a step."""
    answers = [_latest(run, until) for run in runs]
    table = [[known.get(key) for known in answers] for key in dict.fromkeys(key for known in answers for key in known)]
    shared = [row for row in table if len(row) - row.count(None) > 1]
    return sorted(shared, key=lambda row: (row.count(None), any(s and s.split == "train" for s in row)))


def _latest(run: Run, until: int | None) -> dict[str, ShownSample]:
    found: dict[str, ShownSample] = {}
    steps = [step for step in steps_of(run) if until is None or step <= until]
    validated = False
    for depth, step in enumerate(reversed(steps[-_LOOK_BACK.stop :])):
        if validated and depth in _LOOK_BACK:
            break
        for sample in samples_at(run, step):
            found.setdefault(sample.key, sample)
            validated |= sample.split != "train"
    return found


def _steps(run: Run, folder: Path) -> list[int]:
    return sample_steps(run.dir)


def _samples(run: Run, file: Path) -> list[ShownSample]:
    return [_sample(int(file.stem.removeprefix("step_")), row) for row in read_lines(file)]


def _sample(step: int, row: dict[str, Any]) -> ShownSample:
    """A plugin may log any keys. What is long or a conversation is shown in full, and the rest as labels."""
    row = {name: value for name, value in row.items() if value is not None and name != "step"}
    split, prompt, answer, error = (row.pop(name, None) for name in ("split", "prompt", "answer", "error"))
    reward = row.pop("reward") if type(row.get("reward")) in (int, float) else None
    turns = _turns("", row.pop("completion", None))
    for name, value in list(row.items()):
        if _is_conversation(value) or len(str(value)) > _LONG:
            turns += _turns(name, row.pop(name))
    return ShownSample(
        step, str(split or ""), _turns("", prompt), json.dumps(prompt), reward, answer, error, turns, row
    )


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _turns(name: str, value: Any) -> list[ShownTurn]:
    if not _is_conversation(value):
        return [] if value is None else [ShownTurn(name, value, {})]
    labels = [{k: v for k, v in turn.items() if k not in ("role", "content") and v is not None} for turn in value]
    return [
        ShownTurn(str(turn["role"]), turn.get("content") or "", rest) for turn, rest in zip(value, labels, strict=True)
    ]
