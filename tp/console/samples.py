"""Sample completions and games in their groups: those of a step, of a search, or of several runs side by side."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tp.console.files import Stamp, own, read, stamp
from tp.runs.metrics import Row, read_samples, sample_steps, samples_files
from tp.runs.run import Run
from tp.runs.sample_search import Matches, Query, group_of, with_prompt_id

_LOOK_BACK = range(10, 200)
"""How many steps' samples a comparison reads of a run: at least a few, and then on to the last validation."""

_LONG = 60
_MOST_GROUPS, _MOST_IN_A_GROUP, _MOST_CHARACTERS = 100, 64, 2_000_000
"""Of one step. A run that keeps every rollout has far more."""
_OF_THE_GROUP = ("task", "row")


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
    prompt_id: str
    prompt_text: str
    about_prompt: Mapping[str, Any]
    group_size: int | None
    """The responses that were sampled, of which fewer may have been kept."""
    reward: float | None
    answer: Any
    error: Any
    turns: list[ShownTurn]
    labels: Mapping[str, Any]


ShownGroup = list[ShownSample]
_Stamps = tuple[Stamp | None, ...]


@dataclass(frozen=True)
class ShownStep:
    groups: list[ShownGroup]
    left_out: int


def steps_of(run: Run) -> list[int]:
    return read(run, run.dir / "samples", _steps)


def samples_at(run: Run, step: int) -> ShownStep:
    return _step(run, step, _stamps(run, step))


def search(run: Run, query: Query, steps: Sequence[int]) -> Matches:
    """It reads only the steps that are new since the same search was last made. The last step may still grow."""
    stamped = [(step, _stamps(run, step)) for step in steps]
    memory = _searches(run, query)
    seen, found = memory.get("settled", ([], Matches()))
    if stamped[:-1][: len(seen)] != seen:
        seen, found = [], Matches()
    new = (query.in_step(step, read_samples(run.dir, step)) for step, _ in stamped[len(seen) : -1])
    found = query.over([found, query.over(new)])
    memory["settled"] = stamped[:-1], found
    return query.over([found, *(_in_step(run, query, step, stamps) for step, stamps in stamped[-1:])])


def as_groups(rows: Iterable[Row]) -> list[ShownGroup]:
    """In the order of their first rows."""
    groups: dict[str, ShownGroup] = {}
    for row in rows:
        groups.setdefault(group_of(row), []).append(shown(row))
    return list(groups.values())


def side_by_side(runs: Sequence[Run], until: int | None) -> list[list[ShownGroup | None]]:
    """For each prompt that two or more of the runs answered, each run's latest group up to a step."""
    latest = [_latest(run, until) for run in runs]
    # An older run's id is of the prompt's text, and a newer one's of its messages. Equal text joins the two.
    ids = {group[0].prompt_text: key for known in latest for key, group in known.items() if group[0].group_size}
    answers = [
        {key if group[0].group_size else ids.get(group[0].prompt_text, key): group for key, group in known.items()}
        for known in latest
    ]
    table = [[known.get(key) for known in answers] for key in dict.fromkeys(key for known in answers for key in known)]
    shared = [row for row in table if len(row) - row.count(None) > 1]
    return sorted(shared, key=lambda row: (row.count(None), any(own and own[0].split == "train" for own in row)))


def _latest(run: Run, until: int | None) -> dict[str, ShownGroup]:
    found: dict[str, ShownGroup] = {}
    steps = [step for step in steps_of(run) if until is None or step <= until]
    validated = False
    for depth, step in enumerate(reversed(steps[-_LOOK_BACK.stop :])):
        if validated and depth in _LOOK_BACK:
            break
        for group in samples_at(run, step).groups:
            found.setdefault(group[0].prompt_id, group)
            validated |= group[0].split != "train"
    return found


def _steps(run: Run, folder: Path) -> list[int]:
    return sample_steps(run.dir)


def _stamps(run: Run, step: int) -> _Stamps:
    return tuple(stamp(own(run, file)) for file in samples_files(run.dir, step))


@lru_cache(maxsize=16)
def _searches(run: Run, query: Query) -> dict[str, tuple[list[tuple[int, _Stamps]], Matches]]:
    return {}


@lru_cache(maxsize=16)
def _in_step(run: Run, query: Query, step: int, stamps: _Stamps) -> Matches:
    return query.in_step(step, read_samples(run.dir, step))


@lru_cache(maxsize=256)
def _step(run: Run, step: int, stamps: _Stamps) -> ShownStep:
    """Validation comes before training, and a large group before a small one."""
    rows = [with_prompt_id(row | {"step": step}) for row in read_samples(run.dir, step)]
    groups: list[ShownGroup] = []
    characters = {True: 0, False: 0}
    for group in sorted(as_groups(rows), key=lambda group: (group[0].split == "train", -len(group))):
        is_train = group[0].split == "train"
        if len(groups) < _MOST_GROUPS and characters[is_train] < _MOST_CHARACTERS:
            groups.append(group[:_MOST_IN_A_GROUP])
            characters[is_train] += sum(len(str(turn.text)) for sample in groups[-1] for turn in sample.turns)
    return ShownStep(groups, len(rows) - sum(map(len, groups)))


def shown(row: Row) -> ShownSample:
    """A plugin may log any keys. What is long or a conversation is shown in full, and the rest as labels."""
    row = {name: value for name, value in row.items() if value is not None and name != "group"}
    step, split, prompt, answer, error = (row.pop(key, None) for key in ("step", "split", "prompt", "answer", "error"))
    identity, size = row.pop("prompt_id", ""), row.pop("group_size", None)
    about_prompt = {name: row.pop(name) for name in _OF_THE_GROUP if name in row}
    reward = row.pop("reward") if type(row.get("reward")) in (int, float) else None
    turns = _turns("", row.pop("completion", None))
    for name, value in list(row.items()):
        if _is_conversation(value) or len(str(value)) > _LONG:
            turns += _turns(name, row.pop(name))
    return ShownSample(
        step=step,
        split=str(split or ""),
        prompt=_turns("", prompt),
        prompt_id=str(identity),
        prompt_text=json.dumps(prompt),
        about_prompt=about_prompt,
        group_size=size if isinstance(size, int) else None,
        reward=reward,
        answer=answer,
        error=error,
        turns=turns,
        labels=row,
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
