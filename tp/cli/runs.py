"""The runs that a command names."""

from collections.abc import Sequence

import click

from tp.lab.lab import Lab
from tp.runs.run import Run
from tp.runs.store import RunStore, Sweep

run_argument = click.argument("name", metavar="RUN")


def store(*names: str) -> RunStore:
    return RunStore(Lab.of_runs(*names).runs)


def find(name: str) -> Run | Sweep:
    return store(name).find_any(name)


def find_run(name: str) -> Run:
    return store(name).find(name)


def members(found: Sequence[Run | Sweep]) -> list[Run]:
    return list(dict.fromkeys(run for item in found for run in (item.runs() if isinstance(item, Sweep) else [item])))
