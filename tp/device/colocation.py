"""The trainer and the sampler share a device's memory by taking turns. A turn lasts until the other asks for one."""

from collections.abc import Callable

import torch


class Colocation:
    def __init__(self) -> None:
        self._holder: object = None
        self._release: Callable[[], None] = lambda: None

    def take(self, holder: object, release: Callable[[], None]) -> bool:
        """Whether the turn is new, so that the holder must bring back what it gave up."""
        if holder is self._holder:
            return False
        self._release()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # vLLM's allocator cannot use what torch's keeps cached
        self._holder, self._release = holder, release
        return True
