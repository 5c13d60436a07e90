"""A model family turns a config.json into a shape: a list of layers, each made of blocks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, Literal, TypeVar

from tp.extend.block import Block, require_size
from tp.extend.blocks import Attention, Norm
from tp.extend.experts import Experts
from tp.extend.weights import Weight

_B = TypeVar("_B", bound=Block)
Head = Literal["vocabulary", "scalar"]
_LARGEST_TP = 128


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Two residual branches, under Megatron's names. Each is a block, with a norm before it, after it, or both."""

    input_layernorm: Block | None = None
    self_attention: Block
    post_self_attn_layernorm: Block | None = None
    pre_mlp_layernorm: Block | None = None
    mlp: Block
    post_mlp_layernorm: Block | None = None
    output: Block | None = None
    """It takes the sum that the second branch leaves, and gives the layer's result."""

    BRANCHES: ClassVar = (
        ("input_layernorm", "self_attention", "post_self_attn_layernorm"),
        ("pre_mlp_layernorm", "mlp", "post_mlp_layernorm"),
    )

    def blocks(self) -> dict[str, Block]:
        return {slot: block for slot, block in vars(self).items() if block is not None}

    def weights(self) -> Iterator[Weight]:
        for slot, block in self.blocks().items():
            for weight in block.weights():
                yield replace(weight, megatron=f"{slot}.{weight.megatron}")


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A decoder: an embedding, the layers, a norm and a head."""

    family: str
    layer_specs: tuple[LayerSpec, ...]
    final_norm: Norm
    hidden: int
    vocab: int
    tied: bool
    """Whether the head is the embedding's own weight."""
    max_positions: int
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    """The logits become cap · tanh(logits / cap)."""
    head: Head = "vocabulary"
    prefix: str = "model."
    """What the names of the decoder's tensors start with."""
    language_model: str | None = None
    """vLLM's architecture for the decoder alone, where the model has other parts too."""
    sampling_fault: str | None = None
    """Why vLLM would compute another model than the trainer does. A job that samples is then refused."""
    sampling_config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Keys of config.json that vLLM needs, and that transformers neither reads nor always saves."""
    vision: str | None = None
    """For a model with a vision tower, its ``data.energon.model_family``."""
    other_prefixes: tuple[str, ...] = ()
    """What `prefix` is in other saved forms of the model. Its files decide."""
    unused_tensors: tuple[str, ...] = ()
    """Patterns, as for a shell, of tensors that its files may hold and that change nothing in the decoder."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What its config.json asks for that the user may not expect, or that is not followed and does little harm."""
    _overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What ``hf_config_overrides`` has changed in its config.json. tp sets it, and no family does."""

    def __post_init__(self) -> None:
        for name, size in (("layers", self.layers), ("hidden", self.hidden), ("vocab", self.vocab)):
            require_size(name, size)

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def head_outputs(self) -> int:
        return self.vocab if self.head == "vocabulary" else 1

    @cached_property
    def kinds(self) -> list[LayerSpec]:
        """The layers that differ."""
        return list(dict.fromkeys(self.layer_specs))

    @cached_property
    def kind_of_layer(self) -> list[int]:
        """For each layer, its index in `kinds`."""
        numbers = {spec: number for number, spec in enumerate(self.kinds)}
        return [numbers[spec] for spec in self.layer_specs]

    @cached_property
    def block_counts(self) -> dict[Block, int]:
        """How often each block occurs in all the layers."""
        counts: dict[Block, int] = {}
        for number, spec in enumerate(self.kinds):
            for block in spec.blocks().values():
                counts[block] = counts.get(block, 0) + self.kind_of_layer.count(number)
        return counts

    def blocks(self, kind: type[_B]) -> list[_B]:
        """The blocks of that class that differ."""
        return [block for block in self.block_counts if isinstance(block, kind)]

    @cached_property
    def experts(self) -> Experts | None:
        """The first block of experts."""
        return next(iter(self.blocks(Experts)), None)

    @cached_property
    def attention(self) -> Attention | None:
        """The first block of attention."""
        return next(iter(self.blocks(Attention)), None)

    @property
    def divisible_experts(self) -> int:
        """The number that EP must divide."""
        return gcd(*(block.count for block in self.blocks(Experts))) or 1

    def longest_sequence(self, *, in_vllm: bool) -> int:
        """The positions that it has, with scaled rotary embeddings. vLLM 0.32.0 adds none for YaRN."""
        longest = self.max_positions
        for rope in (block.rotary.parameters for block in self.blocks(Attention)):
            if rope["rope_type"] == "linear" or (rope["rope_type"] == "yarn" and not in_vllm):
                trained = rope.get("original_max_position_embeddings") or self.max_positions
                longest = max(longest, int(trained * (rope.get("factor") or 1)))
        return longest

    @property
    def is_recurrent(self) -> bool:
        return any(block.is_recurrent for block in self.block_counts)

    @property
    def branch_tokens(self) -> int | None:
        """What a branch off a shared prompt adds to a micro-batch. None where samples cannot share a prompt."""
        costs = [block.branch_tokens for block in self.block_counts]
        return None if None in costs else max(cost or 0 for cost in costs)

    @cached_property
    def tensor_parallel_sizes(self) -> list[int]:
        sizes = range(1, _LARGEST_TP + 1)
        return [size for size in sizes if all(block.allows_tp(size) for block in self.block_counts)]

    def allows_cp(self, tp: int, cp: int) -> bool:
        return cp == 1 or all(block.allows_cp(tp, cp) for block in self.block_counts)

    def with_head(self, head: Head) -> "ModelShape":
        return self if head == self.head else replace(self, head=head, tied=False)


@dataclass(frozen=True)
class ModelFamily:
    name: str
    """The ``model_type`` in config.json."""
    shape: Callable[[Mapping[str, Any]], ModelShape]
    """Translates config.json. It raises `InputError` for a variant that the trainer would get wrong."""
    harmless_keys: tuple[str, ...] = ()
    """Patterns, as for a shell, of the keys that `shape` may leave unread, since they change nothing."""
