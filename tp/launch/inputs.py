"""A submission's inputs: downloaded, and inspected before and after. Weights come last, for a job that can run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tp.config.node import printable
from tp.config.schema import Finding
from tp.errors import InputError
from tp.inspection.inspector import Inspector
from tp.launch.downloads import fetch_all, fetch_all_but_weights
from tp.launch.fit import fit
from tp.launch.preflight import CheckedRun, judged, with_model_configs

_OF_THE_NODES = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "TMPDIR")
"""They may name folders that only the nodes have."""


def inspected(runs: Sequence[CheckedRun], inspector: Inspector) -> list[CheckedRun]:
    """With the warnings about what is at hand. It raises `InputError` for the first run that would fail."""
    if not runs[0].validated:
        return list(runs)
    with _exported(runs[0].resolved.env):
        found = inspector.inspect([(run.resolved, run.fit.profile) for run in runs])
    checked = []
    for run, findings in zip(runs, found, strict=True):
        try:
            warnings = _without_superseded(run.warnings, findings) + judged(run.resolved, findings)
        except InputError as error:
            if len(runs) == 1:
                raise
            settings = printable(" ".join(run.resolved.overrides))
            raise InputError(f"{error}\nThat is with {settings}, so no variant was submitted") from None
        splits = inspector.splits(run.resolved, run.fit.profile)
        if splits and splits.epoch_rows is None:
            warnings.append("note: the data is large, so only its start was checked here; `tp data FILE` reads all")
        checked.append(replace(run, warnings=list(dict.fromkeys(warnings))))
    return checked


def _without_superseded(warnings: list[str], findings: list[Finding]) -> list[str]:
    """Validation has read the first rows, and said of them what is now known of all."""
    doubts = tuple(printable(finding.message.rpartition("row(s) ")[2]) for finding in findings)
    return [line for line in warnings if not line.endswith(doubts)]


def with_inputs(runs: Sequence[CheckedRun], inspector: Inspector) -> list[CheckedRun]:
    runs = with_model_configs(runs)
    for fetch in (fetch_all_but_weights, fetch_all):
        fetch([run.resolved for run in runs])
        runs = inspected(runs, inspector)
    # The plan that is recorded goes by the model's own config.json, also where a rehearsal downloaded that.
    return [replace(run, fit=fit(run.resolved, run.fit.profile)) for run in runs]


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """The user's code is tried with the variables that the job will have."""
    before = dict(os.environ)
    os.environ.update({name: value for name, value in variables.items() if name not in _OF_THE_NODES})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
