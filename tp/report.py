"""Curves from a script of your own: ``report.log({"train/loss": 0.7}, step=3)``.

Nothing here raises. One rank writes, and outside a custom job none does. This file is copied to Pythons that lack tp,
so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import functools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

__all__ = ["finish", "init", "log"]

_F = TypeVar("_F", bound="Callable[..., None]")
_said: set[str] = set()


def _harmless(function: _F) -> _F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        try:
            if os.environ.get("TUNEPLANE_REPORT_FILE") and _is_first_rank():
                function(*args, **kwargs)
        except Exception as error:
            _say(f"report.{function.__name__} failed: {type(error).__name__}: {error}")

    return cast("_F", call)


@_harmless
def init(*_: Any, total_steps: int | None = None, **__: Any) -> None:
    """Optional. With ``total_steps``, tp can tell the time left. It takes another logger's arguments without harm."""
    if total_steps is not None:
        _append({"total": int(total_steps)})


@_harmless
def log(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Several calls for one step merge. Without a step, it is ``metrics["step"]``, or else the last one plus 1."""
    values = dict(_numbers(metrics, ""))
    inner = values.pop("step", None)
    chosen = inner if step is None else step
    _append({"step": None if chosen is None else int(chosen), "data": values})


@_harmless
def finish(*_: Any, **__: Any) -> None:
    """Optional. Returns once what was logged is on the disk."""
    with open(os.environ["TUNEPLANE_REPORT_FILE"], "ab") as file:
        os.fsync(file.fileno())


def _is_first_rank() -> bool:
    env = os.environ
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
        size = str(distributed.get_world_size())
    elif named := next((name for name in ("RANK", "OMPI_COMM_WORLD_RANK") if env.get(name)), None):
        rank = int(env[named])
        size = env.get("WORLD_SIZE", "")
    else:
        return env.get("TUNEPLANE_NODE_RANK", "0") == "0" == env.get("LOCAL_RANK", "0")
    # `torchrun --standalone` gives each node a rank 0. In a world across nodes, rank 0 may be on any of them.
    standalone = size == env.get("LOCAL_WORLD_SIZE")
    return rank == 0 and not (standalone and env.get("TUNEPLANE_NODE_RANK", "0") != "0")


def _numbers(metrics: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float | None]]:
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/")
            continue
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except Exception:
            _say(f"report.log leaves out {name!r}, which is not a number")
        else:
            yield name, number if math.isfinite(number) else None


def _append(record: dict[str, Any]) -> None:
    # The line break in front ends whatever a killed writer left unfinished.
    with open(os.environ["TUNEPLANE_REPORT_FILE"], "ab", buffering=0) as file:
        file.write(f"\n{json.dumps(record)}\n".encode())


def _say(text: str) -> None:
    if text not in _said:
        _said.add(text)
        with suppress(Exception):
            print(f"tp: {text}", file=sys.stderr)
