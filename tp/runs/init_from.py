"""``--init-from``: a new run keeps its own copy of another run's checkpoint."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tp.errors import InputError
from tp.runs.checkpoint import RECORD, Checkpoint
from tp.runs.checkpoints import Checkpoints
from tp.runs.holds import hold_for_job, holding
from tp.runs.pins import INITIAL_WEIGHTS, MODEL, Pin, Pins, fingerprint
from tp.runs.records import Origin
from tp.runs.run import Run
from tp.runs.status import status
from tp.runs.store import RunStore

_OWN_START = "init"
"""In place of a step: the weights that the other run itself began from."""


def find_origin(store: RunStore, spec: str | None, after: str | None) -> Origin | None:
    """``RUN[@STEP]``. The checkpoints of a run that the new one waits for are looked at when the new one starts."""
    if spec is None:
        return None
    name, at, step = spec.rpartition("@")
    if not at or "/" in step:  # a folder's path may have an @
        name, step = spec, ""
    source = store.find(name)
    step = step or "latest"
    if step == _OWN_START:
        _checkpoint(Origin(dir=str(source.dir), step=step)).require_sizes()
        return Origin(dir=str(source.dir), step=step)
    if not (step.isdecimal() or step in ("latest", "best")):
        raise InputError(f"--init-from {spec}: after the @ comes a step, best, latest or init")
    if after is None or store.find(after) != source or not status(source).active:
        checkpoint = Checkpoints(source.dir).find(step)
        checkpoint.require_sizes()
        step = str(checkpoint.step)
    return Origin(dir=str(source.dir), step=step)


def _checkpoint(origin: Origin) -> Checkpoint:
    source = Run(Path(origin.dir))
    if origin.step != _OWN_START:
        return Checkpoints(source.dir).find(origin.step)
    weights = initial_weights(source)
    if weights is None or not weights.exists():
        raise InputError(f"{source.id} has no weights from an --init-from of its own; name one of its steps")
    return Checkpoint.read(weights)


def initial_weights(run: Run) -> Path | None:
    return run.home / "init" if run.record.init_from else None


def initial_checkpoints(folder: Path | None) -> list[Checkpoint]:
    """A run's copy, and then those that lie under an adapter."""
    return [Checkpoint.read(folder), *initial_checkpoints(folder / "init")] if folder and folder.exists() else []


def initial_pin(run: Run) -> dict[str, Pin]:
    """Empty where the run has no copy. A record holds the digests of its checkpoint's files."""
    weights = initial_weights(run)
    if weights is None or not (weights / RECORD).exists():
        return {}
    return {INITIAL_WEIGHTS: Pin(source=weights.name, fingerprint=fingerprint([weights / RECORD]))}


def require_same_base(origin: Origin, now: Mapping[str, Pin]) -> None:
    """An adapter on other weights would be another model."""
    source = Path(origin.dir)
    latest = Checkpoints(source).latest()
    is_adapter = latest is not None and latest.state.get("trainer", {}).get("adapter")
    if is_adapter and MODEL in Pins.of(source).changed(now):
        raise InputError(
            f"--init-from {source.name}: its adapter was trained on other weights than those of {now[MODEL].source}; "
            "name that model, or use `tp export --merge --accept-changes` and train from the result"
        )


def secure_weights(runs: Sequence[Run], *, waits: bool) -> None:
    """For a run, or a sweep's. One that ``waits`` for another job takes its copy when it starts, and a hold now."""
    origin = runs[0].record.init_from
    if origin is None:
        return
    if waits:
        for run in runs:
            hold_for_job(Path(origin.dir), origin.step, run)
    else:
        with holding(Path(origin.dir), origin.step):
            adopt_weights(runs[0])


def adopt_weights(run: Run) -> None:
    """Hard links cost no space, and they stay when the other run prunes its checkpoints or is deleted."""
    origin = run.record.init_from
    target = initial_weights(run)
    if origin is None or target is None or target.exists():
        return
    try:
        source = _checkpoint(origin)
    except InputError as error:
        raise InputError(f"{target} is missing, and cannot be copied from the run of --init-from: {error}") from None
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".init-") as scratch:
        draft = shutil.copytree(source.path, Path(scratch, "init"), copy_function=link)
        # An adapter means nothing without the weights under it.
        is_adapter = origin.step != _OWN_START and source.state.get("trainer", {}).get("adapter")
        if is_adapter and (under := initial_weights(Run(Path(origin.dir)))):
            shutil.copytree(under, draft / "init", copy_function=link)
        try:
            draft.rename(target)
        except OSError:
            if not target.exists():  # or else another run of the sweep was quicker
                raise


def link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
