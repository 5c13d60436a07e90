"""A process that runs one reward. The reward gets the main thread, and can be killed without harm to the job."""

import asyncio
import faulthandler
import inspect
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from tp.extend.loading import describe, load
from tp.extend.reward import Completion
from tp.process.workers import connect

GRACE = 2.0
"""Seconds that an async reward has beyond its limit to cancel itself, before its process is killed."""
Outcome = list[float] | str
"""A number for each completion of a task, or why there is none."""


@dataclass(frozen=True)
class Spec:
    function: str
    """An import path, or ``/folder/file.py:name``."""
    options: dict[str, Any]
    group: bool
    timeout_seconds: float

    def limit(self, completions: list[Completion]) -> float:
        return self.timeout_seconds * len(completions)

    def argument(self, completions: list[Completion]) -> Completion | list[Completion]:
        return completions if self.group else completions[0]

    def too_slow(self, completions: list[Completion]) -> str:
        return f"no result within {self.limit(completions):g} s"


def serve(descriptor: int) -> None:
    """Says whether the reward is async, or why it cannot be loaded. Then answers each task under its number."""
    connection = connect(descriptor)
    try:
        spec: Spec = connection.recv()
        try:
            function = partial(load(spec.function), **spec.options)
        except (Exception, SystemExit) as error:
            return connection.send(describe(error))
        concurrent = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function.func).__call__)
        connection.send(concurrent)
        if concurrent:
            asyncio.run(_serve_concurrently(connection, spec, function))
        else:
            _serve_in_turn(connection, spec, function)
    except (EOFError, ConnectionError):
        pass  # the job has ended


def _arm(limit: float) -> None:
    """Should the job be killed while the reward hangs, nobody else would end this process."""
    faulthandler.dump_traceback_later(2 * limit + 10, exit=True)


def _serve_in_turn(connection: Connection, spec: Spec, function: Callable[..., Any]) -> None:
    while True:
        task, completions = connection.recv()
        _arm(spec.limit(completions))
        try:
            result = function(spec.argument(completions))
            outcome = _numbers(asyncio.run(result) if inspect.iscoroutine(result) else result, spec, completions)
        except (Exception, SystemExit) as error:
            outcome = describe(error)
        faulthandler.cancel_dump_traceback_later()
        connection.send((task, outcome))


async def _serve_concurrently(connection: Connection, spec: Spec, function: Callable[..., Any]) -> None:
    longest = spec.timeout_seconds

    async def answer(task: int, completions: list[Completion]) -> None:
        nonlocal longest
        _arm(longest := max(longest, spec.limit(completions)))
        try:
            async with asyncio.timeout(spec.limit(completions)) as limit:
                outcome = _numbers(await function(spec.argument(completions)), spec, completions)
        except (Exception, SystemExit) as error:
            outcome = spec.too_slow(completions) if limit.expired() else describe(error)
        connection.send((task, outcome))

    def receive() -> None:
        """In a thread, so that a reward that blocks the loop never blocks the sender."""
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        finally:
            os._exit(0)

    loop = asyncio.get_running_loop()
    threading.Thread(target=receive, daemon=True).start()
    while True:
        _arm(longest)
        await asyncio.sleep(1)


def _numbers(result: Any, spec: Spec, completions: list[Completion]) -> Outcome:
    try:
        values = list(result) if spec.group else [result]
        numbers = [math.nan if isinstance(value, str | bytes) else float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) == len(completions) and all(map(math.isfinite, numbers)):
        return numbers
    wanted = f"a list of {len(completions)} finite numbers" if spec.group else "a finite number"
    return f"returned {result!r:.80} instead of {wanted}"
