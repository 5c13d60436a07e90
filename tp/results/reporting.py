"""Where an evaluation's figures go: its own metrics and table, its log, and the run that it is about."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tp.results.table import Table
from tp.results.tasks import Subject
from tp.runs.evaluations import EvaluationRecord, ScoredSet, write_evaluation
from tp.runs.job import Job


def report(job: Job, subject: Subject, step: int, metrics: Mapping[str, float | None]) -> None:
    """Figures that are of no set."""
    _keep(job, subject, job.dir.name, EvaluationRecord(step=step, metrics=dict(metrics)))


def report_sets(job: Job, subject: Subject, by_step: Mapping[int, Sequence[ScoredSet]]) -> None:
    """It reports the last of these steps, and writes the table of all."""
    step, sets = list(by_step.items())[-1]
    metrics = {name: value for one in sets for name, value in one.metrics(one.name).items()}
    name = job.dir.name if len(by_step) == 1 else f"{job.dir.name}.{step}"
    _keep(job, subject, name, EvaluationRecord(step=step, metrics=metrics, sets=tuple(sets)))
    if job.rank == 0:
        table = Table.of({f"step {step}" if subject.run else "model": sets for step, sets in by_step.items()})
        table.save(job.dir)
        print(table.markdown(), end="")


def _keep(job: Job, subject: Subject, name: str, record: EvaluationRecord) -> None:
    job.log(record.step, {metric: value for metric, value in record.metrics.items() if value is not None})
    if job.rank == 0:
        print("\n".join(f"{metric}: {value:.4g}" for metric, value in record.metrics.items()))
        if subject.run:
            write_evaluation(Path(subject.run), name, record)
