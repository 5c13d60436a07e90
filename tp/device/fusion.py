"""Runs a chain of elementwise operations and reductions as one kernel on a GPU."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from typing import Any, TypeVar, cast

import torch

from tp.device.stand_ins import as_one_kernel

_F = TypeVar("_F", bound=Callable[..., Any])
_RECOMPILE_LIMIT = 64


def fused(function: _F) -> _F:
    """The first argument's device decides."""

    @wraps(function)
    def on_any_device(first: torch.Tensor, *rest: Any) -> Any:
        if first.is_meta:
            return as_one_kernel(function, first, *rest)
        return (compiled(function) if compiles(first.device) else function)(first, *rest)

    return cast(_F, on_any_device)


def compiles(device: torch.device) -> bool:
    """On a CPU compiling would need a C++ compiler, and gain little."""
    return device.type == "cuda"


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for the first shapes, then once more for any. Past the limit, fullgraph makes it an error."""
    options: dict[str, Any] = {"fullgraph": True}
    # In torch 2.13 the setting holds for one thread only, and a GPU's backward pass has a thread of its own.
    if "recompile_limit" in signature(torch.compile).parameters:
        options["recompile_limit"] = _RECOMPILE_LIMIT
    else:  # torch 2.11
        torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    return torch.compile(function, **options)
