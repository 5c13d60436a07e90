"""What a model family tells the trainer: its dimensions, and where each weight lies in a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal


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
    qkv_bias: bool = False
    qk_norm: bool = False

    def tensor_parallel_sizes(self) -> list[int]:
        return [size for size in range(1, self.kv_heads + 1) if self.kv_heads % size == self.ffn % size == 0]


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter and the Hugging Face tensors that make it up. ``{layer}`` stands for a layer's number.

    ``split`` says how tensor-parallel ranks share it:

    - ``whole``: each holds all of it.
    - ``rows``, ``columns``: each holds an equal slice of every source, one source after the other.
    - ``qkv``: as ``rows``, but interleaved by key-value head.
    - ``vocabulary``: as ``rows``, after padding to a multiple of the ranks.
    """

    megatron: str
    sources: tuple[str, ...]
    split: Literal["whole", "rows", "columns", "qkv", "vocabulary"] = "whole"


@dataclass(frozen=True)
class ModelFamily:
    name: str
    """The ``model_type`` in config.json."""
    shape: Callable[[Mapping[str, Any]], ModelShape]
    """Translates config.json. It raises `InputError` for a variant that the trainer would get wrong."""
    weights: tuple[Weight, ...]
