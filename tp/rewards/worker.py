"""A process that runs one reward. The reward gets the main thread, and can be killed without harm to the job."""

import asyncio
import inspect
import math
import os
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from tp.errors import InputError
from tp.extend.loading import describe, load
from tp.extend.reward import Completion
from tp.process.workers import connect
from tp.rewards.forks import Watchdog, children_end_here, detach_children

GRACE = 2.0
"""Seconds that an async reward has beyond its limit to cancel itself, before its process is killed."""
Outcome = list[float | None] | str
"""For each completion of a task a number, or None where the reward does not apply. Or else why it has failed."""


class Answer(NamedTuple):
    task: int
    outcome: Outcome
    traceback: str | None = None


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
    detach_children(connection)
    watchdog = Watchdog()
    try:
        spec: Spec = connection.recv()
        try:
            with children_end_here():
                function = partial(load(spec.function), **spec.options)
        except (Exception, SystemExit) as error:
            return connection.send(describe(error))
        concurrent = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function.func).__call__)
        connection.send(concurrent)
        if concurrent:
            asyncio.run(_serve_concurrently(connection, spec, function, watchdog))
        else:
            _serve_in_turn(connection, spec, function, watchdog)
    except (EOFError, ConnectionError):
        _end_with_children()


def _end_with_children() -> NoReturn:
    """The job has gone. This process leads the group of all that the reward has started."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


def _serve_in_turn(connection: Connection, spec: Spec, function: Callable[..., Any], watchdog: Watchdog) -> None:
    while True:
        task, completions = connection.recv()
        watchdog.arm(spec.limit(completions))
        try:
            with children_end_here():
                result = function(spec.argument(completions))
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
            reply = Answer(task, _numbers(result, spec, completions))
        except (Exception, SystemExit) as error:
            reply = _failed(task, error)
        watchdog.disarm()
        connection.send(reply)


async def _serve_concurrently(
    connection: Connection, spec: Spec, function: Callable[..., Any], watchdog: Watchdog
) -> None:
    longest = spec.timeout_seconds

    async def answer(task: int, completions: list[Completion]) -> None:
        nonlocal longest
        longest = max(longest, spec.limit(completions))
        watchdog.arm(longest)
        try:
            async with asyncio.timeout(spec.limit(completions)) as limit:
                with children_end_here():
                    result = await function(spec.argument(completions))
            reply = Answer(task, _numbers(result, spec, completions))
        except (Exception, SystemExit) as error:
            reply = Answer(task, spec.too_slow(completions)) if limit.expired() else _failed(task, error)
        connection.send(reply)

    def receive() -> None:
        """In a thread, so that a reward that blocks the loop never blocks the sender."""
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        finally:
            _end_with_children()

    loop = asyncio.get_running_loop()
    threading.Thread(target=receive, daemon=True).start()
    while True:
        watchdog.arm(longest)
        await asyncio.sleep(1)


def _failed(task: int, error: BaseException) -> Answer:
    if isinstance(error, InputError):  # its message says all, and has been cleared of keys
        return Answer(task, describe(error))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return Answer(task, describe(error), "".join(traceback.format_exception(type(error), error, frames)).rstrip())


def _numbers(result: Any, spec: Spec, completions: list[Completion]) -> Outcome:
    if result is None:
        return [None] * len(completions)
    try:
        numbers = list(map(_number, result if spec.group else [result]))
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) == len(completions) and all(one is None or math.isfinite(one) for one in numbers):
        return numbers
    wanted = f"a list of {len(completions)} finite numbers" if spec.group else "a finite number"
    return f"returned {result!r:.80} instead of {wanted}"


def _number(value: Any) -> float | None:
    if value is None:
        return None
    return math.nan if isinstance(value, str | bytes) else float(value)
