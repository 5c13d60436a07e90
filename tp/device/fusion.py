"""Runs a chain of elementwise operations and reductions as one kernel on a GPU."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def fused(function: _F) -> _F:
    """The first argument's device decides. On a CPU compiling would need a C++ compiler, and gain little."""

    @wraps(function)
    def either(first: torch.Tensor, *rest: Any) -> Any:
        return (compiled(function) if first.is_cuda else function)(first, *rest)

    return cast(_F, either)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for the first shapes, then once more for any. Past torch's limit, fullgraph makes it an error."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, fullgraph=True)
