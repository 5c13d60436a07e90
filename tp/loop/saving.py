"""Saves and restores a run as a whole: the trainer, the data position, and the method's own state."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from tp.device import world
from tp.errors import InputError, JobError
from tp.loop.config import CheckpointingConfig
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.log import say
from tp.runs.time_limit import TimeLimit
from tp.trainer.stored import TENSORS
from tp.trainer.trainer import Trainer

SaveData = Callable[[Path], Mapping[str, Any]]
"""Writes where a run's data stands into a checkpoint's folder, or returns that as JSON values."""
RestoreData = Callable[[Mapping[str, Any], Path], None]
"""Takes those values, and the folder."""


@dataclass
class Saver:
    checkpoints: Checkpoints
    config: CheckpointingConfig
    trainer: Trainer
    seed: int
    state: dict[str, Any]
    """The method's own."""
    beat: Callable[[], None]
    time_limit: TimeLimit
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _writing: Future[None] | None = None

    def resume(self, restore_data: RestoreData) -> Checkpoint | None:
        _on_first_rank(self.checkpoints.clear_drafts)
        latest = world.gather(self.checkpoints.latest() if world.rank() == 0 else None)[0]
        if latest is None:
            return None
        saved = latest.state["trainer"]
        adapter = self.trainer.adapter
        if saved["adapter"] != (adapter and asdict(adapter) | {"modules": list(adapter.modules)}):
            raise InputError("policy.lora_cfg has changed since the checkpoint; restore it, or use --init-from")
        restore_data(latest.state["data"], latest.path)
        self.trainer.restore(latest.path / TENSORS, saved)
        self.state.update(latest.state["method"])
        return latest

    def save(
        self,
        step: int,
        metrics: Mapping[str, float],
        save_data: SaveData,
        *,
        background: bool,
        validation_due: bool = False,
    ) -> None:
        """In the ``background``, a thread writes a copy of the tensors. One checkpoint is written at a time.

        With ``validation_due`` it holds the state from before the step's validation, so a resumed run begins with that.
        """
        self.check(wait=True)
        world.await_others(self.beat)  # the first rank's thread may still be pruning
        began = time.monotonic()
        tensors = self.checkpoints.draft(step) / TENSORS
        ranking = {"metric": self.config.metric_name, "higher_is_better": self.config.higher_is_better}
        with self._explained(step):
            _on_first_rank(lambda: tensors.mkdir(parents=True))
            data = save_data(tensors.parent)
            write = self.trainer.stage(tensors, copy=background)
        state: dict[str, Any] = {"trainer": self.trainer.state(), "data": data, "method": self.state}
        if validation_due:
            state["validation_due"] = True
        # Copies, since training goes on while the thread writes.
        state = deepcopy(state | {"seed": self.seed, "ranking": ranking})
        metrics = dict(metrics)

        def finish() -> None:
            with self._explained(step):
                write()
                if world.rank() == 0:
                    self.checkpoints.publish(step, metrics, state)
            seconds = time.monotonic() - began
            self.time_limit.note("save", seconds)
            if world.rank() == 0:
                say(f"saved step {step} in {seconds:.1f}s")
                self._prune()

        if background:
            self._writing = self._writer.submit(finish)
        else:
            finish()
            world.await_others(self.beat)

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Those of the validation that was due, by which the checkpoint is ranked."""
        with self._explained(step):
            _on_first_rank(lambda: self.checkpoints.add_metrics(step, metrics))
        if world.rank() == 0:
            self._prune()

    def _prune(self) -> None:
        if self.config.keep_top_k is not None:
            self.checkpoints.prune(self.config.keep_top_k)

    def check(self, wait: bool = False) -> None:
        """Raises the error of a write in the background."""
        if self._writing and (wait or self._writing.done()):
            self._writing.result()
            self._writing = None

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointException) as error:
            self.checkpoints.clear_drafts()
            raise JobError(
                f"cannot write the checkpoint of step {step} to {self.checkpoints.folder}: {_cause(error)}. Earlier "
                "checkpoints are whole; free some space or quota there, and run `tp job resume`"
            ) from None


def _on_first_rank(action: Callable[[], object]) -> None:
    """The others wait for it, and share its failure."""
    failure = None
    try:
        if world.rank() == 0:
            action()
    except OSError as error:
        failure = error
    if failure := world.gather(failure)[0]:
        raise failure


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return (isinstance(error, OSError) and error.strerror) or f"a write failed ({str(error).splitlines()[0]})"
