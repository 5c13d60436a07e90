"""The figures that `tp eval` leaves with the run that it has scored. Two data sets never share a name there."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from tp.runs.files import Part, Record

VALIDATION = "validation"
Figures = Mapping[str, float | None]


class ScoredSet(Part):
    name: str
    """Empty for the one set of an evaluation that names none."""
    label: str
    """What to call it where another set has taken that name."""
    source: str
    """Tells it from other sets: a file's path, say."""
    figures: dict[str, float | None]
    base: dict[str, float | None] = {}  # noqa: RUF012

    def metrics(self, name: str) -> dict[str, float | None]:
        prefix = f"{name}/" if name else ""
        own = {f"eval/{prefix}{metric}": value for metric, value in self.figures.items()}
        return own | {f"eval/base/{prefix}{metric}": value for metric, value in self.base.items()}


class EvaluationRecord(Record):
    """``evals/ID.json``, written by the `tp eval` job of that id. So the metrics' own file keeps its one writer.

    A job that scores several steps writes ``ID.STEP.json`` for each.
    """

    step: int
    metrics: dict[str, float | None]
    """As the job has logged them."""
    sets: tuple[ScoredSet, ...] = ()
    """The same by set. Benchmarks have none, and nor has a record of tp 0.1."""


def write_evaluation(run_dir: Path, name: str, record: EvaluationRecord) -> None:
    (run_dir / "evals").mkdir(exist_ok=True)
    record.write(run_dir / "evals" / f"{name}.json")


def read_evaluations(run_dir: Path) -> list[EvaluationRecord]:
    """Under the names that the run shows. Where two have the same figure, the later one holds."""
    files = sorted(run_dir.glob("evals/*.json"), key=lambda file: file.stem.partition(".")[0])
    return _named_apart([record for file in files if (record := EvaluationRecord.read(file))])


def _named_apart(records: Sequence[EvaluationRecord]) -> list[EvaluationRecord]:
    """A name belongs to the first set that had it. A set's later figures at a step replace all of its earlier ones."""
    owners: dict[str, str] = {}
    latest: dict[tuple[int, str], EvaluationRecord] = {}
    for record in records:
        if not record.sets and "eval/accuracy" in record.metrics:
            owners.setdefault("", VALIDATION)
        for one in record.sets:
            name = next(name for name in _names(one) if owners.setdefault(name, one.source) == one.source)
            latest[record.step, name] = EvaluationRecord(step=record.step, metrics=one.metrics(name))
    return [*(record for record in records if not record.sets), *latest.values()]


def _names(scored: ScoredSet) -> Iterator[str]:
    yield from (scored.name, scored.label)
    yield from (f"{scored.label}_{number}" for number in count(2))
