"""`tp job verify`: a run's checkpoints, snapshot, inputs and metrics, against what it recorded of them."""

from collections.abc import Iterator
from pathlib import Path

from tp.cluster.check import Check
from tp.errors import InputError
from tp.lab.lab import SNAPSHOT_FILE
from tp.lab.resolve import resolve_on_node
from tp.lab.snapshot import Snapshot, first_few
from tp.lab.snapshot_files import ARCHIVE, at_hand, edits_since
from tp.node.inputs import pins_of
from tp.runs.checkpoint import Damaged, in_words
from tp.runs.checkpoints import Checkpoints, read_checkpoint
from tp.runs.holds import holding
from tp.runs.init_from import initial_pin, initial_weights
from tp.runs.metrics import metrics_faults, read_metrics
from tp.runs.pins import Pins
from tp.runs.run import Run


def verify_run(run: Run) -> Iterator[Check]:
    checkpoints = Checkpoints(run.dir)
    for path in checkpoints.paths():
        with holding(run.dir, path.name.removeprefix("step_")):
            if path.exists():
                yield _checkpoint(path.name, path)
    for path in checkpoints.damaged():
        yield Check(path.name, "note", "a job found it damaged, and went back to an earlier one")
    folder = initial_weights(run)
    while folder and folder.exists():
        yield _checkpoint(str(folder.relative_to(run.home)), folder)
        folder /= "init"
    try:
        if not run.record.entry:
            with at_hand(run.home / "snapshot", run.dir / ARCHIVE) as snapshot:
                yield from _snapshot(snapshot)
                yield from _inputs(run, snapshot)
    except InputError as error:
        yield Check("inputs", "failed", str(error))
    yield _metrics(run)


def _metrics(run: Run) -> Check:
    faults = metrics_faults(run.dir)
    reached = run.progress().step or 0  # first, since a running job goes on
    last = max((row["step"] for row in read_metrics(run.dir)), default=0)
    if last < reached:
        faults.append(f"they end at step {last}, and the run reached step {reached}")
    return Check("metrics", "failed", in_words(faults)) if faults else Check("metrics", "ok", "every line can be read")


def _checkpoint(name: str, path: Path) -> Check:
    try:
        checkpoint = read_checkpoint(path)
    except Damaged as error:
        return Check(name, "failed", error.fault)
    if not checkpoint.files:
        return Check(name, "note", "unchecked, since it was written without digests")
    if faults := checkpoint.faults():
        return Check(name, "failed", ", ".join(faults))
    size = sum(digest.bytes for digest in checkpoint.files.values())
    return Check(name, "ok", f"{len(checkpoint.files)} files, {size:,} bytes")


def _inputs(run: Run, snapshot: Path) -> Iterator[Check]:
    run.config()  # a damaged record raises
    pins = Pins.of(run.dir)
    if not pins.inputs:
        yield Check("inputs", "note", "unchecked, since none was pinned")
        return
    if not (snapshot / SNAPSHOT_FILE).exists():
        raise InputError(f"not compared, since {snapshot / SNAPSHOT_FILE} is missing; restore the snapshot from a copy")
    now = pins_of(resolve_on_node(snapshot, run.launch.inputs, checks=False)) | initial_pin(run)
    changed = pins.changed(now)
    for what, pin in pins.inputs.items():
        if what not in now:
            yield Check(what, "failed", f"{pin.source} cannot be found from here")
        elif what in changed:
            yield Check(what, "failed", f"{pin.source} has changed since the run was submitted")
        else:
            yield Check(what, "ok", pin.source)
    for change in pins.accepted:
        yield Check(change.what, "note", f"was changed on purpose after step {change.step}")


def _snapshot(root: Path) -> Iterator[Check]:
    """An added file is no fault, since a custom job may write there."""
    digests = Snapshot.read(root).digests if (root / SNAPSHOT_FILE).exists() else {}
    if not digests:  # an older tp took none, and a missing snapshot fails the check of the inputs
        return
    edits = edits_since(root, digests)
    if edits.changed:
        yield Check("snapshot", "failed", f"changed since the run was submitted: {first_few(edits.changed)}")
    if edits.missing:
        yield Check("snapshot", "failed", f"missing: {first_few(edits.missing)}")
    if not (edits.changed or edits.missing):
        yield Check("snapshot", "ok", f"{len(digests)} files")
