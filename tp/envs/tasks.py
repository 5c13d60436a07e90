"""Where episodes start from: a data set's rows, or seeds alone."""

from tp.data.example import Example
from tp.data.order import draw
from tp.data.splits import Rows, Splits
from tp.extend.environment import Task

_ENDLESS = 2**40
_VALIDATION_ROWS = 256


def blank_data(validation_rows: int | None) -> Splits:
    """Stands in for a data set. A row holds nothing, and its number gives the seed."""
    return Splits(Rows(_ENDLESS, _blank, "blank"), Rows(validation_rows or _VALIDATION_ROWS, _blank, "blank"))


def _blank(row: int) -> Example:
    return Example([], origin=f"task {row}")


def task_of(example: Example, *labels: object) -> Task:
    """The labels give the seed."""
    seed = draw("task", *labels) % 2**31
    return Task(seed=seed, prompt=example.prompt, answer=example.answer, tools=example.tools, extra=example.extra)
