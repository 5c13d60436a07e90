"""The rows that are looked at closely."""

from collections.abc import Sequence

from tp.data.example import Example
from tp.data.order import row_at
from tp.data.rows import as_text

_LEAST_ROWS = 16


def sample_of(rows: Sequence[Example], most: int, characters: int) -> list[Example]:
    """The same ones each time. Long rows are fewer, so that tokenising them takes no longer."""
    chosen: list[Example] = []
    for position in range(min(most, len(rows))):
        row = rows[row_at(position, len(rows), seed=0, epoch=0) if len(rows) > most else position]
        characters -= sum(len(as_text(turn["content"])) for turn in row.messages + (row.chosen or []) * 2)
        chosen.append(row)
        if characters < 0 and len(chosen) >= _LEAST_ROWS:
            break
    return chosen


def own_reply(row: Example) -> str | None:
    """The row's last reply, which in RL is a worked solution or the bare answer."""
    replies = row.messages[len(row.prompt) :]
    return as_text(replies[-1]["content"]) if replies else None


def prompt_text(row: Example) -> str:
    return "\n".join([*(as_text(turn["content"]) for turn in row.prompt), row.prefill])
