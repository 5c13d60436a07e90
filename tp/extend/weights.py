"""Where a parameter of the trainer lies in a Hugging Face checkpoint, and how ranks split it."""

from dataclasses import dataclass
from math import prod
from typing import Literal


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

    ``megatron`` is its name inside a block's module or, in a model's weight map, inside its ``layer`` or the model.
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
    kv_heads: int = 1
    """For the split ``qkv``."""
    is_buffer: bool = False
    """Whether it is never trained. Its module holds it as a float32 parameter that requires no gradient."""
    transposed: bool = False
    """For a stack of experts: whether each one's matrix has a row for each input, and not for each output."""

    @property
    def size(self) -> int:
        """Its parameters. A source with no name is padding."""
        if self.is_buffer:
            return 0
        return sum(prod(source.shape) for source in self.sources if source.name)
