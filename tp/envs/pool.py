"""The job's side of the episodes' processes. No call waits for an environment, except `poll` for as long as asked."""

import resource
import selectors
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from tp.config.schema import Context
from tp.envs.calls import Calls, Reply
from tp.envs.config import EnvironmentConfig
from tp.envs.host import GRACE
from tp.errors import InputError, JobError
from tp.extend.environment import Action, Observation, Outcome, Task
from tp.process.workers import START_SECONDS, spawn

Answer = Observation | Calls | Outcome | str
"""What an environment returned, or how it failed."""


class EnvironmentPool:
    def __init__(
        self,
        name: str,
        factory: str,
        options: dict[str, Any],
        timeout_seconds: float,
        start_seconds: float = START_SECONDS,
    ) -> None:
        self._name, self._timeout = name, timeout_seconds
        self._connections: dict[int, Connection] = {}
        self._deadlines: dict[int, float] = {}
        """Of the episodes that owe an answer."""
        self._selector = selectors.DefaultSelector()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # each episode takes a descriptor, and the usual soft limit is 1024
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._host, self._control = spawn("tp.envs.host")
        try:
            self._control.send((factory, options))
            problem = self._control.recv() if self._control.poll(start_seconds) else f"it took over {start_seconds:g} s"
        except (EOFError, ConnectionError):
            problem = "its process died"
        if problem:
            self._host.end()
            self.close()
            raise InputError(f"the environment {name} cannot be loaded: {problem}")

    @property
    def busy(self) -> bool:
        return bool(self._deadlines)

    def start(self, key: int, task: Task) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._tell("start", key, theirs)
        self._connections[key] = Connection(ours.detach())
        self.send(key, task)

    def send(self, key: int, message: Task | Action | list[Reply]) -> None:
        with suppress(ConnectionError):  # polling finds that it died
            self._connections[key].send(message)
        self._selector.register(self._connections[key], selectors.EVENT_READ, key)
        self._deadlines[key] = time.monotonic() + self._timeout

    def poll(self, seconds: float) -> dict[int, Answer]:
        """The answers that have come. It waits that long for the first."""
        answers: dict[int, Answer] = {}
        now = time.monotonic()  # before looking, so that an answer that came in time is never late
        for ready, _ in self._selector.select(seconds):
            connection = self._connections[ready.data]
            self._selector.unregister(connection)
            del self._deadlines[ready.data]
            try:
                answers[ready.data] = connection.recv()
            except (EOFError, OSError):
                answers[ready.data] = "its process died"
        for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
            answers[key] = f"gave no answer within environment.step_timeout_seconds ({self._timeout:g})"
            self.end(key)
        return answers

    def end(self, key: int) -> None:
        """An environment that is waiting for an action may close; one that is busy is killed."""
        if connection := self._connections.pop(key, None):
            if busy := self._deadlines.pop(key, None):
                self._selector.unregister(connection)
            connection.close()
            self._tell("kill" if busy else "close", key)

    def close(self) -> None:
        for connection in (*self._connections.values(), self._control):
            connection.close()
        self._selector.close()
        self._host.end(patience=2 * GRACE)

    def _tell(self, order: str, key: int, handle: socket.socket | None = None) -> None:
        try:
            self._control.send((order, key))
            if handle:
                send_handle(self._control, handle.fileno(), self._host.pid)
        except ConnectionError:
            raise JobError(f"the process that starts the episodes of {self._name} died; check the memory") from None


class EnvironmentPools:
    """A pool for each environment, opened when it is first needed. A pickled copy starts with none."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: dict[str, EnvironmentPool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvironmentPools, (self._context,)

    @property
    def busy(self) -> bool:
        return any(pool.busy for pool in self._open.values())

    def open(self, config: EnvironmentConfig) -> EnvironmentPool:
        key = repr((config.name, config.options, config.step_timeout_seconds))
        if key not in self._open:
            environment, options = config.load(self._context)
            config.require_runnable(self._context)
            self._open[key] = EnvironmentPool(
                environment.name, environment.factory, options, config.step_timeout_seconds
            )
        return self._open[key]

    def poll(self, seconds: float) -> dict[int, Answer]:
        """As `EnvironmentPool.poll`. No two episodes may have the same key."""
        busy = [pool for pool in self._open.values() if pool.busy]
        if not busy:
            time.sleep(seconds)
        return {key: answer for pool in busy for key, answer in pool.poll(seconds / len(busy)).items()}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
