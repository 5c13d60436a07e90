"""A block is one part of a layer. It tells the planner and the trainer all that they need of it, without torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import ClassVar

from tp.extend.weights import HFTensor, Weight


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    """What decides a block's memory in a training step, besides its own sizes."""

    tp: int
    ep: int
    cp: int = 1
    token_sharers: int
    """The TP ranks that divide the tokens between layers: ``tp`` under sequence parallelism, and otherwise 1."""
    width: int
    """Bytes of one activation."""
    gpu: bool
    frozen: bool
    """Whether only a LoRA adapter is trained."""
    dropout: bool
    """Whether that adapter drops some of its inputs."""
    adapts_experts: bool = False

    def dropout_bytes(self, inputs: float) -> float:
        """For so many inputs of adapted linear layers: a mask, and a thinned copy."""
        return inputs * (1 + self.width) if self.dropout else 0.0


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """A subclass is a frozen dataclass too. Bytes and numbers are for one token, on one rank.

    Under context parallelism a rank has only its own stretch of the tokens, and those are the ones that count.
    """

    name: str
    """Its module's name in a layer of transformers, such as ``self_attn``. Empty is the layer itself."""
    hidden: int

    module: ClassVar[str]
    """The import path of its torch module, which is built from Megatron's config and this block.

    The module is called with activations [tokens, 1, hidden] and a `LayerContext`, and gives activations.
    """
    is_recurrent: ClassVar[bool] = False
    """Whether a state runs along the row."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int:
                require_size(f"{self.name}.{field.name}", vars(self)[field.name])

    @abstractmethod
    def weights(self) -> Iterable[Weight]:
        """Every parameter of its module."""

    @abstractmethod
    def kept_bytes(self, step: StepSettings) -> float:
        """What it keeps for the backward pass, besides its input."""

    def backward_bytes(self, step: StepSettings) -> float:
        """The gradients that exist for a moment in its backward pass."""
        return 0.0

    def allows_tp(self, size: int) -> bool:
        return True

    def allows_cp(self, tp: int, cp: int) -> bool:
        """Whether it can work on a row that is cut into ``cp`` stretches. It is asked only where those are several."""
        return False

    @property
    def branch_tokens(self) -> int | None:
        """What it keeps for a sample that branches off a shared prompt, in tokens. None where no sample can."""
        return None if self.is_recurrent else 0

    @property
    def active_parameters(self) -> float:
        """Those that one token meets. Each costs 6 FLOPs in training."""
        return sum(weight.size for weight in self.weights())

    @property
    def inner_width(self) -> int:
        """Numbers in vLLM's activations inside it, on all ranks together, where those are wider than ``hidden``."""
        return 0

    def cache_per_token(self, tp: int) -> float:
        """Numbers in vLLM's KV cache."""
        return 0.0

    def state_per_sequence(self, tp: int) -> float:
        """Numbers that vLLM keeps for a sequence of any length."""
        return 0.0

    def tensor(self, name: str, *shape: int) -> HFTensor:
        """One of its tensors, by the name that it has inside this block in transformers."""
        return HFTensor(f"{self.name}.{name}" if self.name else name, shape)


def require_size(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, and a size is a whole number from 1")
