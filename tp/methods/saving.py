"""Saves and restores a run as a whole: the trainer, the data position, and the method's own state."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from tp.device import world
from tp.errors import InputError, JobError
from tp.methods.config import CheckpointingConfig
from tp.methods.feed import Stream
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.trainer.stored import TENSORS
from tp.trainer.trainer import Trainer


@dataclass(frozen=True)
class Saver:
    checkpoints: Checkpoints
    config: CheckpointingConfig
    trainer: Trainer
    feed: Stream[Any]
    seed: int
    state: dict[str, Any]
    """The method's own."""

    def resume(self) -> Checkpoint | None:
        _on_first_rank(self.checkpoints.clear_drafts)
        if (latest := world.gather(self.checkpoints.latest() if world.rank() == 0 else None)[0]) is None:
            return None
        saved, adapter = latest.state["trainer"], self.trainer.adapter
        if saved["adapter"] != (adapter and asdict(adapter) | {"modules": list(adapter.modules)}):
            raise InputError("policy.lora_cfg has changed since the checkpoint; restore it, or use --init-from")
        self.feed.restore(latest.state["data"], latest.path)
        self.trainer.restore(latest.path / TENSORS, saved)
        self.state.update(latest.state["method"])
        return latest

    def save(self, step: int, metrics: Mapping[str, float], position: Any) -> None:
        tensors = self.checkpoints.draft(step) / TENSORS
        ranking = {"metric": self.config.metric_name, "higher_is_better": self.config.higher_is_better}
        try:
            _on_first_rank(lambda: tensors.mkdir(parents=True))
            data = self.feed.save(position, tensors.parent)
            state: dict[str, Any] = {"trainer": self.trainer.save(tensors), "data": data, "method": self.state}
            state |= {"seed": self.seed, "ranking": ranking}
            _on_first_rank(lambda: self.checkpoints.publish(step, metrics, state))
        except (OSError, CheckpointException) as error:
            self.checkpoints.clear_drafts()
            raise JobError(
                f"cannot write the checkpoint of step {step} to {self.checkpoints.folder}: {_cause(error)}. Earlier "
                "checkpoints are whole; free some space or quota there, and run `tp job resume`"
            ) from None
        if (keep := self.config.keep_top_k) is not None:
            _on_first_rank(lambda: self.checkpoints.prune(keep))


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
