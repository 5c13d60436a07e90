"""Keeps Python's cycle collector away from the engines' modules, whose million objects take a second for each pass."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from contextlib import suppress

_MANY_MODULES = 50
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def spare_imports() -> None:
    """From now on, what survives a full collection amid imports is left out of the later ones.

    Collecting stays on, and once the imports are over nothing more is left out. So a step's garbage is still freed.
    """
    known = len(sys.modules)

    def freeze(phase: str, info: dict[str, int]) -> None:
        nonlocal known
        if phase == "stop" and info["generation"] == 2 and len(sys.modules) >= known + _MANY_MODULES:
            known = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze)
    atexit.register(_finish, gc.unfreeze)
    atexit.register(gc.callbacks.remove, freeze)


def spare_exit() -> None:
    """For a process that is about to end. vLLM's exit hooks would thaw all objects, and walk them twice."""
    gc.freeze()
    gc.unfreeze = lambda: None


def _finish(unfreeze: Callable[[], None]) -> None:
    """Python's shutdown would make several passes. Without them, nothing else flushes a file that was left open."""
    unfreeze()
    if sys.modules.get("triton"):  # which would list its uncollected objects as leaks, in the job's log
        return
    for file in gc.get_objects():
        if issubclass(type(file), _FILES):
            with suppress(OSError, ValueError):
                if file.writable() and file.seekable():  # a pipe might block
                    file.flush()
    gc.freeze()
