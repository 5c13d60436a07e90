"""The environment ``agent``: a program that was written against the OpenAI client, in a process of its own."""

import ast
import asyncio
import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from tp.envs.calls import NO_REWARD, Call, Calls, Reply
from tp.envs.chat_api import ChatRequest
from tp.envs.endpoint import Endpoint
from tp.errors import InputError
from tp.extend.environment import Outcome, Task
from tp.extend.environment_results import checked
from tp.extend.loading import describe, load

_QUIET_SECONDS = 0.03
"""Calls that come no further apart are sampled together."""
_OF_THIS_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_Open = list[tuple[Call, Future[Reply]]]
_Ending = Outcome | str


class Agent:
    """It answers with `Calls` where other environments give an observation."""

    def __init__(self, function: str | None, command: list[str], folder: str, use_call_temperature: bool) -> None:
        self._function = function
        self._command = command
        self._folder = folder
        self._use_temperature = use_call_temperature
        self._events: SimpleQueue[_Open | _Ending] = SimpleQueue()
        self._open: _Open = []
        self._stdout, self._stderr = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        self._kill: Callable[[], None] = lambda: None

    @staticmethod
    def _preload(function: str | None, **_: object) -> None:
        """In the process that forks the episodes. The agent's own file must wait: it may make its client at import."""
        file = (function or "").rpartition(":")[0]
        modules = ["openai.resources.chat"] if function else []
        for node in ast.parse(Path(file).read_bytes()).body if file.endswith(".py") else ():
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
        for module in modules:
            with suppress(Exception):  # it is the lab's own, or else importing the file will say what is wrong
                import_module(module)

    def reset(self, task: Task) -> Calls:
        endpoint = Endpoint(self._answer)
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        os.environ.update(OPENAI_BASE_URL=endpoint.url, OPENAI_API_BASE=endpoint.url, OPENAI_API_KEY=endpoint.key)
        os.environ.update(no_proxy=direct, NO_PROXY=direct)
        wait = self._start_function(self._function, task) if self._function else self._start_command(task)
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        threading.Thread(target=lambda: self._events.put(wait()), daemon=True).start()
        first = self._next()
        if isinstance(first, Outcome):
            raise InputError(
                "the agent ended without a call; have its client take OPENAI_BASE_URL from the environment"
            )
        return first

    def step(self, replies: Sequence[Reply]) -> Calls | Outcome:
        for (_, future), reply in zip(self._open, replies, strict=True):
            future.set_result(reply)
        return self._next()

    def close(self) -> None:
        self._kill()

    def _answer(self, request: ChatRequest) -> list[Reply]:
        opened = [(call, Future[Reply]()) for call in request.calls(self._use_temperature)]
        self._events.put(opened)
        return [future.result() for _, future in opened]

    def _next(self) -> Calls | Outcome:
        self._open = []
        with suppress(Empty):
            while True:
                event = self._events.get(timeout=_QUIET_SECONDS if self._open else None)
                if isinstance(event, str):
                    raise InputError(event)
                if isinstance(event, Outcome):
                    return event
                self._open += event
        self._open.sort(key=lambda pair: repr(pair[0]))  # their order of arrival differs from run to run
        return Calls([call for call, _ in self._open])

    def _start_function(self, function: str, task: Task) -> Callable[[], _Ending]:
        ours, theirs = Pipe(duplex=False)
        child = get_context("fork").Process(target=self._run_function, args=(function, task, theirs))
        child.start()
        theirs.close()
        self._kill = child.kill

        def wait() -> _Ending:
            with suppress(EOFError):
                ending: _Ending = ours.recv()
                return ending
            child.join()
            return self._failure(child.exitcode or 0)

        return wait

    def _run_function(self, function: str, task: Task, result: Connection) -> None:
        for file, descriptor in ((self._stdout, 1), (self._stderr, 2)):
            os.dup2(file.fileno(), descriptor)
        os.chdir(self._folder)
        random.seed(task.seed)  # a fork has drawn another
        try:
            reward = load(function)(task)
            result.send(_outcome(asyncio.run(reward) if inspect.iscoroutine(reward) else reward))
        except (Exception, SystemExit) as error:
            result.send(describe(error))
        sys.stdout.flush()

    def _start_command(self, task: Task) -> Callable[[], _Ending]:
        variables = {name: value for name, value in os.environ.items() if name not in _OF_THIS_PYTHON}
        with tempfile.TemporaryFile("w+") as given:
            json.dump(asdict(task), given)
            given.seek(0)
            files: dict[str, Any] = {"stdin": given, "stdout": self._stdout, "stderr": self._stderr}
            try:
                child = subprocess.Popen(self._command, cwd=self._folder, env=variables, **files)
            except OSError as error:
                raise InputError(f"cannot start {self._command[0]}: {error.strerror}") from None
        self._kill = child.kill
        return partial(self._wait_for_command, child)

    def _wait_for_command(self, child: subprocess.Popen[bytes]) -> _Ending:
        if status := child.wait():
            return self._failure(status)
        try:
            printed = json.loads(_last_line(self._stdout))
        except ValueError:
            printed = None
        if not (isinstance(printed, dict) and "reward" in printed):
            return _outcome(None)
        try:
            return _outcome(Outcome(printed["reward"], metrics=dict(printed.get("metrics") or {})))
        except (InputError, TypeError, ValueError) as error:
            return f"the agent's last line is wrong: {error}"

    def _failure(self, status: int) -> str:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        said = _last_line(self._stderr)[:400]
        return f"the agent {how}: {said}" if said else f"the agent {how}"


def _outcome(reward: Any) -> Outcome:
    if reward is None:
        reward = Outcome(reason=NO_REWARD)
    given = reward if isinstance(reward, Outcome) else Outcome(reward)
    if isinstance(given.reward, str):
        raise InputError(f"the agent returned the text {given.reward!r:.60}; return its reward, or None")
    outcome = checked(given)
    assert isinstance(outcome, Outcome)
    return outcome


def _last_line(file: Any) -> str:
    size = os.fstat(file.fileno()).st_size
    tail = os.pread(file.fileno(), 1 << 16, max(0, size - (1 << 16)))
    return tail.decode(errors="replace").strip().rpartition("\n")[2]
