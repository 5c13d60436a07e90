"""What a model family tells the trainer: its dimensions, and where each weight lies in a checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """A feed-forward layer of which each token uses `active` experts out of `count`."""

    count: int
    active: int
    ffn: int
    renormalize: bool


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    """Linear attention by the gated delta rule, which takes the place of full attention in `layers`."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A decoder with RMSNorm, rotary grouped-query attention and a SwiGLU feed-forward layer."""

    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    norm_eps: float
    rope: Mapping[str, Any]
    """transformers' ``rope_parameters``: ``rope_type``, ``rope_theta`` and that type's own keys."""
    max_positions: int
    prefix: str = "model."
    """What the names of the decoder's tensors start with."""
    language_model: str | None = None
    """vLLM's architecture for the decoder alone, where the model has other parts too."""
    sampling_fault: str | None = None
    """Why vLLM would compute another model than the trainer does. A job that samples is then refused."""
    vision: str | None = None
    """For a model with a vision tower, its ``data.energon.model_family``."""
    rope_axes: tuple[int, ...] = ()
    """Where an image's tokens have positions in time (0), height (1) and width (2): each rotated pair's axis."""
    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    """Each head's query is followed by a gate for that head's output."""
    zero_centred_norms: bool = False
    experts: ExpertShape | None = None
    delta_net: DeltaNetShape | None = None

    def is_recurrent(self, layer: int) -> bool:
        return self.delta_net is not None and layer in self.delta_net.layers

    def tensor_parallel_sizes(self) -> list[int]:
        divided = [self.heads, *([] if self.experts else [self.ffn])]
        divided += [self.delta_net.key_heads, self.delta_net.value_heads] if self.delta_net else []
        return [
            size
            for size in range(1, self.heads + 1)
            if all(count % size == 0 for count in divided)
            and (self.kv_heads % size == 0 or (size % self.kv_heads == 0 and self.head_dim % size == 0))
        ]


@dataclass(frozen=True)
class HFTensor:
    """A Hugging Face tensor. Its ``shape`` is read as rows, and columns for all other axes."""

    name: str
    shape: tuple[int, ...]
    sections: tuple[int, ...] = ()
    """Where it fuses several projections, the rows of each. Ranks then take a slice of every section."""


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter and the Hugging Face tensors that make it up.

    ``megatron`` is its name inside a layer where ``layer`` is given, and otherwise inside the model.
    ``split`` says how ranks share it:

    - ``whole``: each holds all of it.
    - ``rows``, ``columns``: each TP rank holds an equal slice of every source, one source after the other.
    - ``qkv``: the sources are interleaved by key-value head, and each TP rank holds an equal run of rows.
    - ``vocabulary``: as ``rows``, after padding to a multiple of the TP ranks.
    - ``experts``: the sources follow each other, and each EP rank holds an equal run of them.
    """

    megatron: str
    sources: tuple[HFTensor, ...]
    split: Literal["whole", "rows", "columns", "qkv", "vocabulary", "experts"] = "whole"
    layer: int | None = None


@dataclass(frozen=True)
class ModelFamily:
    name: str
    """The ``model_type`` in config.json."""
    shape: Callable[[Mapping[str, Any]], ModelShape]
    """Translates config.json. It raises `InputError` for a variant that the trainer would get wrong."""
    weights: Callable[[ModelShape], Iterable[Weight]]
    """The weight map, in the order of the model. Loading, weight updates and checkpoints all follow it."""
