"""What episodes need to know of the sampler: its tokenizer, and how long a response may be."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xxhash import xxh3_64_intdigest

from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.inference.config import GenerationConfig
from tp.inference.request import Request, integers

_T = TypeVar("_T")
_DECIDING = ("temperature", "top_p", "top_k", "stop_strings", "stop_token_ids")


@dataclass(frozen=True)
class Limits:
    tokenizer: ChatTokenizer
    config: GenerationConfig
    length: int
    beat: Callable[[], None] = lambda: None
    """A sign of life, for a long wait."""
    kept: dict[Hashable, Any] = field(default_factory=dict)

    def prompt(self, example: Example) -> list[int] | None:
        """A row's ids, or None where they leave no room for a response."""
        ids = self.tokenizer.prompt(example) if example.messages else []
        return ids if len(ids) < self.length else None

    def room(self, request: Request) -> int:
        """The most tokens that its response can have."""
        limits = (request.max_new_tokens or self.config.max_new_tokens, request.max_tokens)
        return min([self.length - len(request.ids), *filter(None, limits)])

    def digest(self, request: Request) -> int:
        """Saved tokens are used only for a request with the same digest. Checkpoints hold it, so it must not change."""
        own = [request.seed, self.room(request), str(request.adapter), request.temperature, request.top_k]
        settings = [getattr(self.config, name) for name in _DECIDING] + list(request.stop)
        return xxh3_64_intdigest(integers(request.ids).tobytes() + repr(own + settings).encode())

    def keep(self, key: Hashable, opener: Callable[[], _T]) -> _T:
        """For what episodes share and a letter cannot carry, such as processes. They must end with this rank."""
        if key not in self.kept:
            self.kept[key] = opener()
        kept: _T = self.kept[key]
        return kept
