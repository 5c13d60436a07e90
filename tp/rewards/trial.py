"""Files of completions, on which `tp score` tries a reward."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tp.data.chat_template import PROBE
from tp.data.example import Example
from tp.data.files import read_rows
from tp.data.rows import BadRow, as_text, column_name, is_empty
from tp.data.tokens import ChatTokenizer
from tp.data.turns import holds_turns, read_turns
from tp.errors import InputError
from tp.extend.reward import Completion

_COLUMNS = {
    "text": ("completion", "response", "output"),
    "answer": ("answer", "ground_truth", "expected_answer", "final_answer", "reference"),
    "prompt": ("prompt", "question", "problem", "instruction", "messages"),
    "tokens": ("tokens",),
    "truncated": ("truncated",),
}


def read_groups(
    files: list[Path], encoding: str | None, tokenizer: ChatTokenizer | None, notes: list[str]
) -> Iterator[list[tuple[str, Completion]]]:
    """Each completion with its file and row. Neighbours with the same prompt and answer are a group."""

    def completions() -> Iterator[tuple[str, Completion]]:
        known = {name for names in _COLUMNS.values() for name in names}
        for row in (row for file in files for row in read_rows(file, known, notes, encoding)):
            try:
                if row.problem:
                    raise BadRow(row.problem)
                yield row.origin, _completion(row.values, tokenizer)
            except BadRow as problem:
                raise InputError(f"{row.origin}: {problem}") from None

    for _, group in groupby(completions(), key=lambda item: (item[1].prompt, item[1].answer)):
        yield list(group)


def _completion(values: dict[str, Any], tokenizer: ChatTokenizer | None) -> Completion:
    spelled = {column_name(name): name for name in values}
    extra = dict(values)
    found = {part: next((spelled[name] for name in names if name in spelled), None) for part, names in _COLUMNS.items()}
    if not found["text"]:
        raise BadRow(f"has no column completion, only {', '.join(map(repr, values))}; add or rename one")
    cells = {part: cell for part, name in found.items() if name and not is_empty(cell := extra.pop(name))}
    reply = cells.get("text", "")
    prompt = cells.get("prompt")
    text = as_text(read_turns(reply, "completion")[-1]["content"] if holds_turns(reply) else reply)
    tokens = as_text(cells.get("tokens", "")).strip()
    if not tokens.isdecimal() and tokens:
        raise BadRow(f"tokens should be a count, and is {tokens[:40]!r}")
    asked = prompt if holds_turns(prompt) else {"role": "user", "content": prompt}
    messages = [] if prompt is None else read_turns(asked, "prompt")
    opening = tokenizer.opening(Example(messages or PROBE.messages)) if tokenizer else ""
    return Completion(
        text=text if text.lstrip().startswith(opening.strip()) else opening + text,
        prompt=messages,
        answer=as_text(cells["answer"]) if "answer" in cells else None,
        extra=extra,
        tokens=len(tokenizer.encode(text)) if tokenizer else int(tokens) if tokens else None,
        truncated=as_text(cells.get("truncated", "")).strip().lower() in ("true", "yes", "1"),
    )
