"""What a block's module knows of the micro-batch that it computes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp.device.fusion import fused
from tp.extend.blocks import Rotary
from tp.trainer import context_parallel
from tp.trainer.expert_load import ExpertLoad
from tp.trainer.packing import Pack

_T = TypeVar("_T")


@dataclass(frozen=True)
class LayerContext:
    """It travels through Megatron's decoder as the attention mask. Its tokens are this CP rank's stretch of the row."""

    pack: Pack
    angles: Mapping[Rotary, tuple[Tensor, Tensor]]
    """The cosine and the sine, each [tokens, 1, rotated dims / 2]."""
    load: ExpertLoad | None = None
    """Where routers note their choices, in a pass that counts them."""
    layer: int = 0
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Makes it at the first call with that key, for later layers and for recomputation. It must hold no graph."""
        if key not in self._made:
            self._made[key] = make()
        made: _T = self._made[key]
        return made

    @property
    def positions(self) -> Tensor:
        """[tokens]: each token's place in its own sample."""
        return self.pack.positions[self.pack.stretch]

    def rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        return _rotated(heads, *self.angles[rotary])

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None = None,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention within each sample. ``sinks`` is [heads], and the others are [tokens, heads, dim].

        Keys and values may have fewer heads.
        """
        query = context_parallel.by_heads(query)
        key = context_parallel.keys_by_heads(key)
        value = context_parallel.keys_by_heads(value)
        if sinks is not None:
            sinks = context_parallel.own_heads(sinks)
        return context_parallel.by_tokens(self.pack.attention(window)(query, key, value, scale, sinks))


@fused
def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
