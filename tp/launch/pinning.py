"""Pins the inputs of a submission, and compares those of a resumed run with its pins."""

from collections.abc import Sequence
from dataclasses import replace

from tp.config.node import printable
from tp.errors import InputError
from tp.lab.resolve import Resolved
from tp.lab.snapshot import Snapshot
from tp.lab.snapshot_files import digests_of
from tp.node.inputs import Input, inputs_of, loose_code
from tp.runs.checkpoints import Checkpoints
from tp.runs.init_from import initial_pin, require_same_base
from tp.runs.pins import Accepted, Pin, Pins
from tp.runs.records import Origin
from tp.runs.run import Run


class Pinning:
    """The variants of a sweep share the work."""

    def __init__(self) -> None:
        self._pins: dict[str, Pin] = {}
        self._inputs: list[Input] = []

    def pins(self, resolved: Resolved) -> dict[str, Pin]:
        inputs = inputs_of(resolved)
        for one in inputs.values():
            if repr(one) not in self._pins:
                self._pins[repr(one)] = one.pin()
                self._inputs.append(one)
        return {what: self._pins[repr(one)] for what, one in inputs.items()}

    def completed(self, snapshot: Snapshot, *, copies: bool) -> Snapshot:
        """With the commits of all that has been pinned and, where it ``copies``, with the small files.

        No file is added after those, so it then takes the digests.
        """
        commits = {key: commit for one in self._inputs for key, commit in one.commits.items()}
        snapshot = replace(snapshot, commits=commits | snapshot.commits)
        if copies:
            snapshot = snapshot.with_files({path: files for one in self._inputs for path, files in one.named.items()})
            snapshot = replace(snapshot, digests=digests_of(snapshot.root))
        snapshot.write()
        return snapshot


def pin_new_runs(
    runs: Sequence[Run], variants: Sequence[Resolved], snapshot: Snapshot, origin: Origin | None
) -> Snapshot:
    pinning = Pinning()
    for run, resolved in zip(runs, variants, strict=True):
        pins = pinning.pins(resolved)
        if origin:
            require_same_base(origin, pins)
        Pins(inputs=pins).save(run.dir)
    return pinning.completed(snapshot, copies=True)


def loose_code_notices(resolved: Resolved) -> list[str]:
    fix = "move it into common/ or the experiment's folder, so that the run keeps a copy"
    return [printable(f"{path} is read in place, and must not change; {fix}") for path in loose_code(resolved)]


def pins_to_resume(run: Run, now: dict[str, Pin], accepts: bool) -> tuple[Pins, list[str]]:
    """With a warning for each change. One that would reach a checkpoint is refused, unless the user ``accepts`` it."""
    pins = Pins.of(run.dir)
    now = now | initial_pin(run)
    changes = [f"{run.id}: {line}" for line in pins.changes_in_words(now)]
    saved = Checkpoints(run.dir).latest()
    if changes and saved and not accepts:
        raise InputError("\n".join(changes) + "\nRestore that, or go on with it on purpose with --accept-changes")
    accepted = [Accepted(what=what, step=saved.step, before=pins.inputs[what]) for what in pins.changed(now) if saved]
    renewed = Pins(inputs=pins.inputs | now, accepted=(*pins.accepted, *accepted), accepting=accepts)
    return renewed, [f"warning: {line}" for line in changes]
