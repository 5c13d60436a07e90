"""Opens the weights of a run's checkpoint or of a model, with no trainer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.extend.family import ModelShape
from tp.extend.weights import Weight
from tp.models import hub
from tp.models.shapes import is_quantized, read_shape
from tp.models.shards import weight_map
from tp.models.stacks import stack_of
from tp.results.tasks import Subject
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.init_from import initial_checkpoints, initial_weights
from tp.runs.run import Run
from tp.trainer.stored import Stored, Trained, has_scalar_head, stored_weights


@dataclass(frozen=True)
class Weights:
    model_name: str
    tokenizer: TokenizerConfig
    context: Context
    checkpoint: Checkpoint | None = None
    began_with: Path | None = None
    """The checkpoint of another run that this one's training started from."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """``policy.hf_config_overrides``."""

    @classmethod
    def of(cls, subject: Subject) -> "Weights":
        if subject.run is None:
            assert subject.model is not None
            return cls(subject.model, TokenizerConfig(), Context(Path.cwd(), Path.cwd()))
        run, (config, context) = Run(Path(subject.run)), subject.training()
        checkpoint = Checkpoints(run.dir).find(subject.step)
        checkpoint.require_sizes()
        subject.require_pinned()
        overrides = checkpoint.state.get("trainer", {}).get("hf_config_overrides", {})
        policy = config.policy
        return cls(policy.model_name, policy.tokenizer, context, checkpoint, initial_weights(run), overrides)

    def require_sound(self, rank: int = 0, ranks: int = 1) -> None:
        """It reads this rank's share of the checkpoints' files."""
        for checkpoint in filter(None, (self.checkpoint, *initial_checkpoints(self.began_with))):
            checkpoint.require_sound(rank, ranks)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def folder(self) -> Path:
        """The model as it was before any training."""
        return hub.fetch_model(self.model_name, self.context)

    @property
    def needs_writing(self) -> bool:
        """Whether a server of vLLM's needs them written out, and cannot read `folder`."""
        return self.checkpoint is not None or is_quantized(self.folder)

    @property
    def shape(self) -> ModelShape:
        shape = read_shape(self.folder, self.overrides)
        return shape.with_head("scalar") if self.checkpoint and has_scalar_head(self.checkpoint) else shape

    def base(self) -> Stored:
        return stored_weights(self.folder, self.began_with, self.shape)

    def trained(self) -> Stored:
        return Trained(self.checkpoint, self.base()) if self.checkpoint else self.base()


@dataclass(frozen=True)
class FrozenPolicy:
    """Stands in for the trainer as the source of vLLM's weights."""

    stored: Stored
    shape: ModelShape
    updates: int

    def weights(self, base: bool = False) -> Iterator[tuple[str, Tensor]]:
        """As `Trainer.weights`: with ``base``, each layer's experts are stacked."""
        for weight in weight_map(self.shape):
            if base and len(weight.sources) > 1 and (stack := stack_of(weight)):
                yield stack.name, self._joined(weight).view(stack.shape)
            else:
                for source in weight.sources:
                    yield source.name, self.stored.read(source.name)

    def _joined(self, weight: Weight) -> Tensor:
        """It is filled in place, so that the host never holds a layer's experts twice."""
        first = self.stored.read(weight.sources[0].name)
        joined = first.new_empty(len(weight.sources), *first.shape)
        joined[0] = first
        for number, source in enumerate(weight.sources[1:], 1):
            joined[number] = self.stored.read(source.name)
        return joined
