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
from tp.loop.batching import Batching
from tp.loop.config import CheckpointingConfig
from tp.runs.checkpoint import Checkpoint, in_words
from tp.runs.checkpoints import Checkpoints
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
    batching: Batching
    series: int = 0
    """How often the run's inputs have been changed on purpose."""
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _writing: Future[None] | None = None

    def resume(self, restore_data: RestoreData) -> Checkpoint | None:
        _on_first_rank(self.checkpoints.clear_drafts)
        latest = self._newest_sound()
        if latest is None:
            return None
        saved = latest.state["trainer"]
        adapter = self.trainer.adapter
        if saved["adapter"] != (adapter and asdict(adapter) | {"modules": list(adapter.modules)}):
            raise InputError("policy.lora_cfg has changed since the checkpoint; restore it, or use --init-from")
        restore_data(latest.state["data"], latest.path)
        self.trainer.restore(latest.path / TENSORS, saved)
        self.state.update(latest.state["method"])
        self.batching = self.batching.after(latest.state.get("batching"), latest.step)
        return latest

    def _newest_sound(self) -> Checkpoint | None:
        """The first rank chooses, and the others read their share of each checkpoint that it asks about."""
        if world.rank() > 0:
            while asked := world.gather(None)[0]:
                self._faults(asked)
            return world.gather(None)[0]

        def faults_of(checkpoint: Checkpoint) -> list[str]:
            world.gather(checkpoint)
            return self._faults(checkpoint)

        found = self.checkpoints.newest_sound(faults_of)
        world.gather(None)  # tells the others that no more checkpoints will be asked about
        return world.gather(found)[0]

    def _faults(self, checkpoint: Checkpoint, group: Any = None) -> list[str]:
        own = checkpoint.faults(world.rank(), world.size(), self.beat)
        world.await_others(self.beat, group)
        return [fault for faults in world.gather(own, group) for fault in faults]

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
        ranking = {
            "metric": self.config.metric_name,
            "higher_is_better": self.config.higher_is_better,
            "series": self.series,
        }
        with self._explained(step):
            _on_first_rank(lambda: tensors.mkdir(parents=True))
            data = save_data(tensors.parent)
            write = self.trainer.stage(tensors, copy=background)
        state: dict[str, Any] = {"trainer": self.trainer.state(), "data": data, "method": self.state}
        if validation_due:
            state["validation_due"] = True
        # Copies, since training goes on while the thread writes.
        state = deepcopy(state | {"seed": self.seed, "ranking": ranking, "batching": asdict(self.batching)})
        metrics = dict(metrics)

        writers = world.writers()

        def finish() -> None:
            with self._explained(step):
                written = {f"{TENSORS}/{name}": digest for name, digest in write().items()}
                if world.rank() == 0:
                    self.checkpoints.publish(step, metrics, state, written)
                    say(f"saved step {step} in {time.monotonic() - began:.1f}s")
            self._prune(step, writers)
            self.time_limit.note("save", time.monotonic() - began)

        if background:
            self._writing = self._writer.submit(finish)
        else:
            finish()
            world.await_others(self.beat)

    def amend(self, step: int, save_data: SaveData) -> None:
        """For weights that are saved already. Only where the data stands is written anew."""
        self.check(wait=True)
        world.await_others(self.beat)
        with self._explained(step):
            data = save_data(self.checkpoints.path(step))
            _on_first_rank(lambda: self.checkpoints.replace_data(step, data))
        if world.rank() == 0:
            say(f"added the rollouts in flight to the checkpoint of step {step}")

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Those of the validation that was due, by which the checkpoint is ranked."""
        with self._explained(step):
            _on_first_rank(lambda: self.checkpoints.add_metrics(step, metrics))
        self._prune(step)

    def _prune(self, step: int, group: Any = None) -> None:
        """Only once the checkpoint of this step has been read back."""
        keep = self.config.keep_top_k
        if keep is None:
            return
        is_due = world.rank() == 0 and self.checkpoints.spare(keep)
        latest = world.gather(self.checkpoints.find(str(step)) if is_due else None, group)[0]
        if latest is None:
            return
        if faults := self._faults(latest, group):
            raise JobError(
                f"the checkpoint of step {step} does not read back as it was written: {in_words(faults)}. No earlier "
                "one was deleted; have that storage checked, and run `tp job resume`"
            )
        if world.rank() == 0:
            self.checkpoints.prune(keep)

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
