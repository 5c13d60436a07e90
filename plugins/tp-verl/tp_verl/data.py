"""Data as verl reads it. Files in its own format are handed over, and any other that tp reads is converted."""

import json
from functools import lru_cache
from itertools import islice
from pathlib import Path

from tp import Context, Example, InputError
from tp.data.files import read_rows
from tp.data.source import Source
from tp.data.source_config import SourceConfig

_FIRST_ROWS = 1024
_COLUMNS = {"prompt", "data_source", "reward_model"}


def check_rows(path: str, context: Context, least: int) -> None:
    count = _count(path, context, _source(path, context).identity())
    if count < min(least, _FIRST_ROWS):
        raise InputError(f"{path} has {count} rows, and one step takes {least}; lower data.train_batch_size")


def known_rows(path: str, context: Context) -> tuple[int, bool]:
    """How many rows the login node has seen, and whether those are all."""
    count = _count(path, context, _source(path, context).identity())
    return count, count < _FIRST_ROWS


@lru_cache(16)
def _count(path: str, context: Context, identity: str) -> int:
    """A sweep asks about the same files for each of its runs."""
    source = _source(path, context)
    if _is_native(source):  # it may hold images, which only verl can read
        rows = (row for file in source.files for row in read_rows(file, _COLUMNS, []))
        return sum(1 for _ in islice(rows, _FIRST_ROWS))
    return len([_answer(example) for example in islice(source, _FIRST_ROWS)])


def files_for_verl(path: str, context: Context, data_source: str, converted: Path) -> list[str]:
    source = _source(path, context)
    if _is_native(source):
        return list(map(str, source.files))
    with converted.open("w") as file:
        for index, example in enumerate(source):
            row = {
                "prompt": example.prompt,
                "data_source": example.extra.get("data_source") or data_source,
                "reward_model": {"style": "rule", "ground_truth": _answer(example)},
                "extra_info": {**example.extra, "index": index},
            }
            file.write(json.dumps(row, default=str) + "\n")
    return [str(converted)]


def _source(path: str, context: Context) -> Source:
    return Source(SourceConfig(data_path=path), context, "prompts")


def _is_native(source: Source) -> bool:
    first = next(read_rows(source.files[0], _COLUMNS, []), None)
    readable = all(file.suffix in (".parquet", ".json", ".jsonl") for file in source.files)
    return bool(readable and first and first.values.keys() >= _COLUMNS and isinstance(first.values["prompt"], list))


def _answer(example: Example) -> str:
    """verl's rewards want the final answer alone, which GSM8K writes after ####."""
    if example.answer is None:
        raise InputError(f"{example.origin}: has no answer for the reward to compare with; add a column answer")
    _, marked, answer = example.answer.rpartition("####")
    return answer.strip().replace(",", "") if marked else answer
