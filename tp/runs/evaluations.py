"""The figures that `tp eval` leaves with the run that it has scored. Two data sets never share a name there."""

from collections.abc import Iterator, Mapping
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
    records = _read(run_dir)
    latest = {  # a set's later figures at a step replace all of its earlier ones
        (records[key].step, name): EvaluationRecord(step=records[key].step, metrics=one.metrics(name))
        for key, one, name in _named_apart(records)
    }
    return [*(record for record in records.values() if not record.sets), *latest.values()]


def renamed_sets(run_dir: Path, evaluation: str) -> dict[str, str]:
    """The run's names for those of an evaluation's sets whose own were taken, by their labels."""
    named = _named_apart(_read(run_dir))
    return {one.label: name for key, one, name in named if key.partition(".")[0] == evaluation and name != one.name}


def _read(run_dir: Path) -> dict[str, EvaluationRecord]:
    files = sorted(run_dir.glob("evals/*.json"), key=lambda file: file.stem.partition(".")[0])
    return {file.stem: record for file in files if (record := EvaluationRecord.read(file))}


def _named_apart(records: Mapping[str, EvaluationRecord]) -> Iterator[tuple[str, ScoredSet, str]]:
    """Each set, between its record's key and its name in the run. A name belongs to the first set that had it."""
    owners: dict[str, str] = {}
    for key, record in records.items():
        if not record.sets and "eval/accuracy" in record.metrics:
            owners.setdefault("", VALIDATION)
        for one in record.sets:
            yield key, one, next(name for name in _names(one) if owners.setdefault(name, one.source) == one.source)


def _names(scored: ScoredSet) -> Iterator[str]:
    yield from (scored.name, scored.label)
    yield from (f"{scored.label}_{number}" for number in count(2))
