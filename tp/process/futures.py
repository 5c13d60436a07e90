"""Chains the results that worker processes have yet to give."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def finished(value: _T) -> Future[_T]:
    future = Future[_T]()
    future.set_result(value)
    return future


def then(future: Future[_T], function: Callable[[_T], _R]) -> Future[_R]:
    """The function runs in the thread that completes the future. An error of either is the new future's."""
    chained = Future[_R]()

    def complete(_: object) -> None:
        try:
            result = function(future.result())
        except Exception as error:
            chained.set_exception(error)
        else:
            chained.set_result(result)

    future.add_done_callback(complete)
    return chained


def all_of(futures: Sequence[Future[_T]]) -> Future[list[_T]]:
    """Completes with the last of them."""
    # Each future that completes takes a permit. There is one too few, so the last gets none.
    permits = threading.Semaphore(max(0, len(futures) - 1))
    last = Future[None]() if futures else finished(None)

    def count(_: object) -> None:
        if not permits.acquire(blocking=False):
            last.set_result(None)

    for future in futures:
        future.add_done_callback(count)
    return then(last, lambda _: [future.result() for future in futures])
