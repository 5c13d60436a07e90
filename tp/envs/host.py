"""A process that imports an environment once, and forks for each episode.

So an episode that hangs or crashes is alone in that, and global state such as `random`'s is its own.
"""

import asyncio
import gc
import inspect
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from tp.envs.calls import Calls
from tp.extend.environment import Env, Observation, Outcome, Task
from tp.extend.environment_results import checked
from tp.extend.loading import describe, load
from tp.process.workers import connect

GRACE = 5.0
"""Seconds that an environment has to close."""


def serve(descriptor: int) -> None:
    """Says why the environment cannot be loaded, or None. Then it starts and ends episodes as it is told."""
    control = connect(descriptor)
    running: dict[int, int] = {}
    ending: dict[int, float] = {}
    with suppress(EOFError, ConnectionError):  # the job has ended
        path, options = control.recv()
        try:
            factory = partial(load(path), **options)
            if preload := getattr(factory.func, "_preload", None):
                preload(**options)
        except (Exception, SystemExit) as error:
            control.send(describe(error))
            return
        control.send(None)
        gc.freeze()  # or each episode's first collection would copy all pages
        while True:
            if control.poll(0.1 if ending else None):
                order, key = control.recv()
                if order != "start":
                    if key in running:
                        grace = GRACE if order == "close" else 0
                        ending[running.pop(key)] = time.monotonic() + grace
                elif pid := _fork(control, factory):
                    running[key] = pid
            _reap(ending)
    ending |= dict.fromkeys(running.values(), time.monotonic() + GRACE)
    while ending:
        _reap(ending)
        time.sleep(0.01)


def _reap(deadlines: dict[int, float]) -> None:
    """A process is waited for only once its group is killed, so that its id cannot have gone to another."""
    for pid, deadline in list(deadlines.items()):
        if time.monotonic() >= deadline or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            del deadlines[pid]


def _fork(control: Connection, factory: Callable[[], Env]) -> int | None:
    with Connection(recv_handle(control)) as connection:
        try:
            if pid := os.fork():
                return pid
        except OSError as error:
            with suppress(ConnectionError):
                connection.send(f"could not get a process ({error.strerror}); lower environment.concurrency")
            return None
        try:
            os.setpgid(0, 0)
            control.close()
            os.set_inheritable(connection.fileno(), False)
            _episode(connection, factory)
        finally:
            os._exit(0)


def _episode(connection: Connection, factory: Callable[[], Env]) -> None:
    """Answers the task and each action, until the job hangs up. An error is answered with its description."""
    env = None
    runner = asyncio.Runner()

    def call(method: Callable[..., Any], *arguments: object) -> Any:
        result = method(*arguments)
        return runner.run(result) if inspect.iscoroutine(result) else result

    def answer(method: Callable[..., Any], argument: object) -> Observation | Calls | Outcome:
        result = call(method, argument)
        return result if isinstance(result, Calls) else checked(result, task.players)

    task: Task = connection.recv()
    random.seed(task.seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(task.seed)
    try:
        env = call(factory)
        if isinstance(first := answer(env.reset, task), Outcome):
            return connection.send("returned an Outcome from reset, before anyone could act")
        connection.send(first)
        while action := _next(connection):
            connection.send(answer(env.step, action))
    except (Exception, SystemExit) as error:
        connection.send(describe(error))
    finally:
        try:
            call(getattr(env, "close", lambda: None))
        except Exception as error:
            print(f"an environment failed to close: {describe(error)}", file=sys.stderr)


def _next(connection: Connection) -> Any:
    with suppress(EOFError, ConnectionError):
        return connection.recv()
    return None
