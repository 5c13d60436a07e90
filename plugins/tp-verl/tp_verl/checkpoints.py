"""verl's checkpoints as the run's own, so that tp checks and prunes them. verl prunes only those of one attempt.

A finished ``verl/global_step_N`` moves to ``checkpoints/step_N/verl``, and a link takes its place.
"""

import shutil
from pathlib import Path

from tp.runs.checkpoints import Checkpoints

_PREFIX = "global_step_"


class VerlCheckpoints:
    def __init__(self, run_dir: Path, folder: Path, keep: int | None) -> None:
        """``folder`` is where verl saves."""
        self._checkpoints = Checkpoints(run_dir)
        self._folder = folder
        self._keep = keep
        self._marker = folder / "latest_checkpointed_iteration.txt"
        """verl writes the step here once a checkpoint is whole, and resumes from that step."""

    def resume(self) -> int | None:
        """Points verl at the newest sound checkpoint, and returns its step."""
        self._take_back_drafts()
        self._publish_new()
        sound = self._checkpoints.newest_sound()
        if sound:
            self._marker.write_text(str(sound.step))
            self._link(sound.step)
        else:
            self._marker.unlink(missing_ok=True)
        # verl would write into these again: one that was cut short, or the link to one that was set aside.
        for step, path in self._saved().items():
            if not sound or step > sound.step:
                _remove(path)
        return sound.step if sound else None

    def publish(self) -> None:
        """Unless tp knows of verl's checkpoints, a requeued run looks stuck."""
        if not (self._publish_new() and self._keep):
            return
        self._checkpoints.prune(self._keep)
        latest = self._checkpoints.latest()
        for step, path in self._saved().items():
            if latest and step < latest.step and not self._published(step).exists():
                _remove(path)

    def _publish_new(self) -> bool:
        try:
            whole = int(self._marker.read_text())
        except (FileNotFoundError, ValueError):  # the second while verl writes it
            return False
        latest = self._checkpoints.latest()
        known = latest.step if latest else -1
        new = [step for step, path in self._saved().items() if known < step <= whole and not path.is_symlink()]
        # A folder is there already where its record is damaged.
        new = [step for step in new if not self._published(step).exists()]
        for step in new:
            draft = self._checkpoints.draft(step)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            self._path(step).rename(draft / "verl")
            self._checkpoints.publish(step, {}, {"framework": "verl"})
            self._link(step)
        return bool(new)

    def _take_back_drafts(self) -> None:
        """The digests of a large model take minutes, and a kill in that time must not cost the checkpoint."""
        latest = self._checkpoints.latest()
        for moved in self._checkpoints.folder.glob(".step_*/verl"):
            step = int(moved.parent.name.removeprefix(".step_"))
            if (not latest or step > latest.step) and not moved.is_symlink():
                moved.rename(self._path(step))
        self._checkpoints.clear_drafts()

    def _link(self, step: int) -> None:
        path = self._path(step)
        if not path.exists():  # in runs of tp-verl 0.1.0 it is the folder itself, and the checkpoint has the link
            path.symlink_to(Path("..", self._checkpoints.folder.name, f"step_{step}", "verl"))

    def _saved(self) -> dict[int, Path]:
        """Oldest first."""
        numbers = [path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*")]
        return {step: self._path(step) for step in sorted(int(number) for number in numbers if number.isdecimal())}

    def _path(self, step: int) -> Path:
        return self._folder / f"{_PREFIX}{step}"

    def _published(self, step: int) -> Path:
        return self._checkpoints.folder / f"step_{step}"


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
