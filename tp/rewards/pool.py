"""The worker processes of one reward. One that hangs or dies is replaced, and costs only the tasks that it held.

One that is killed from outside costs nothing, since that says nothing about its tasks: they get a second try.
"""

import math
import signal
import socket
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import wait

from tp.errors import InputError, JobError
from tp.extend.reward import Completion
from tp.process.workers import START_SECONDS, WARNINGS, spawn
from tp.rewards.worker import GRACE, Answer, Outcome, Spec

_FROM_OUTSIDE = {-number for number in (signal.SIGKILL, *WARNINGS)}
"""Exit statuses. Slurm's warnings kill a worker that has not yet set its handlers."""
_STARTS = 3
"""A worker that is killed this often while it loads is probably out of memory."""
_SECONDS_TO_EXIT = 2


class _Worker:
    def __init__(self, spec: Spec, start: int = 1) -> None:
        self.process, self.connection = spawn("tp.rewards.worker")
        with suppress(ConnectionError):  # greeting it finds that it died
            self.connection.send(spec)
        self.start = start
        self.ready = False
        self.started = time.monotonic()
        self.deadlines: dict[int, float] = {}
        """For each task that it holds."""

    def deadline(self) -> float:
        return min(self.deadlines.values(), default=math.inf) if self.ready else self.started + START_SECONDS

    def kill(self, patience: float = 0) -> int:
        """Ends it and whatever it started, and gives its exit status."""
        self.process.end(patience)
        self.connection.close()
        return self.process.returncode or 0


@dataclass(frozen=True)
class _Task:
    completions: list[Completion]
    outcome: Future[Outcome]


class _Queue:
    """The numbers of the tasks that no worker holds."""

    def __init__(self) -> None:
        self._waiting = deque[int]()
        self._lost_at: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self, worker: _Worker) -> int | None:
        """A second try is for a new worker, since whatever killed one may be on its way to the others."""
        for task in self._waiting:
            if self._lost_at.get(task, -math.inf) <= worker.started:
                self._waiting.remove(task)
                return task
        return None

    def add(self, task: int) -> None:
        self._waiting.append(task)

    def put_back(self, task: int) -> None:
        self._waiting.appendleft(task)

    def retry(self, task: int) -> bool:
        """Whether it had a try left."""
        if task in self._lost_at:
            return False
        self._lost_at[task] = time.monotonic()
        self.put_back(task)
        return True


class RewardPool:
    """A plain reward gets up to ``size`` processes, a task each. An async one gets one, with ``concurrency`` tasks.

    From the first task on, a thread looks after the workers. So a task begins as soon as there is room for it.
    """

    def __init__(self, name: str, spec: Spec, size: int, concurrency: int) -> None:
        self.name = name
        self.spec = spec
        self.first_traceback: str | None = None
        self._size = size
        self._concurrency = concurrency
        self._concurrent = False
        self._workers = [_Worker(spec)]
        self._submitted = deque[_Task]()
        self._tasks: dict[int, _Task] = {}
        self._numbers = count()
        self._queue = _Queue()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._closed = False
        self._starting = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def has_loaded(self, within: float) -> bool:
        """Or has failed to, which `wait_until_loaded` then says."""
        return bool(wait([self._workers[0].connection], within))

    def wait_until_loaded(self) -> None:
        while not self._workers[0].ready:
            wait([self._workers[0].connection], START_SECONDS)
            self._greet(self._workers[0])

    def close(self) -> None:
        """Tasks that have no outcome yet are given up."""
        self._closed = True
        if self._thread.is_alive():
            self._wake_thread()
            self._thread.join()
        self._give_up(JobError(f"the reward {self.name} was ended before it had answered"))
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def submit(self, completions: list[Completion]) -> Future[Outcome]:
        """Any thread may call it."""
        task = _Task(completions, Future())
        self._submitted.append(task)
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._wake_thread()
        return task.outcome

    def _wake_thread(self) -> None:
        with suppress(BlockingIOError):  # it has yet to read the earlier ones
            self._wakeup_writer.send(b"!")

    def _serve(self) -> None:
        while not self._closed:
            try:
                self._take_submitted()
                self._hand_out()
                self._wait()
                for worker in list(self._workers):
                    for task, outcome in self._collect(worker).items():
                        self._tasks.pop(task).outcome.set_result(outcome)
            except Exception as error:
                self._give_up(error)

    def _take_submitted(self) -> None:
        while self._submitted:
            number = next(self._numbers)
            self._tasks[number] = self._submitted.popleft()
            self._queue.add(number)

    def _wait(self) -> None:
        """For an answer, a deadline or a new task."""
        soonest = min((worker.deadline() for worker in self._workers), default=math.inf)
        seconds = min(max(0, soonest - time.monotonic()), 60)
        readable = wait([self._wakeup_reader, *(worker.connection for worker in self._workers)], seconds)
        if self._wakeup_reader in readable:
            self._wakeup_reader.recv(1 << 16)

    def _give_up(self, error: Exception) -> None:
        while self._workers:
            self._workers.pop().kill()
        self._take_submitted()
        tasks, self._tasks = self._tasks, {}
        self._queue = _Queue()
        for task in tasks.values():
            task.outcome.set_exception(error)

    def _hand_out(self) -> None:
        """A task goes only to a worker that can begin it at once, so waiting never counts against its limit."""
        capacity, size, grace = (self._concurrency, 1, GRACE) if self._concurrent else (1, self._size, 0)
        for worker in self._workers:
            while worker.ready and len(worker.deadlines) < capacity:
                task = self._queue.take(worker)
                if task is None:
                    break
                completions = self._tasks[task].completions
                try:
                    worker.connection.send((task, completions))
                except ConnectionError:
                    self._queue.put_back(task)
                    break  # it died while idle; collecting replaces it
                worker.deadlines[task] = time.monotonic() + self.spec.limit(completions) + grace
        starting = sum(not worker.ready for worker in self._workers)
        for _ in range(min(size - len(self._workers), len(self._queue) - starting)):
            self._workers.append(_Worker(self.spec))

    def _collect(self, worker: _Worker) -> dict[int, Outcome]:
        late = time.monotonic() >= worker.deadline()
        if not worker.ready:
            if late or worker.connection.poll():
                self._greet(worker)
            return {}
        if worker.connection.poll():
            try:
                answer: Answer = worker.connection.recv()
            except (EOFError, OSError):  # the second also where it died in the middle of an answer
                return self._bury(worker)
            del worker.deadlines[answer.task]
            self.first_traceback = self.first_traceback or answer.traceback
            return {answer.task: answer.outcome}
        if not late:
            return {}
        self._workers.remove(worker)
        worker.kill()
        return {task: self.spec.too_slow(self._tasks[task].completions) for task in worker.deadlines}

    def _bury(self, worker: _Worker) -> dict[int, Outcome]:
        """The tasks that have failed with a worker that died."""
        self._workers.remove(worker)
        status = worker.kill(_SECONDS_TO_EXIT)  # at once, the status could be that of this very kill
        failed = dict[int, Outcome]()
        for task in worker.deadlines:
            if status not in _FROM_OUTSIDE or not self._queue.retry(task):
                failed[task] = _death(status)
        return failed

    def _greet(self, worker: _Worker) -> None:
        try:
            greeting = worker.connection.recv() if worker.connection.poll() else f"it took over {START_SECONDS} s"
        except (EOFError, OSError):
            status = worker.kill(_SECONDS_TO_EXIT)
            if status in _FROM_OUTSIDE and worker.start < _STARTS:
                self._workers[self._workers.index(worker)] = _Worker(self.spec, worker.start + 1)
                return
            greeting = _death(status)
        if isinstance(greeting, str):
            raise InputError(f"the reward {self.name} cannot be loaded: {greeting}")
        worker.ready = True
        self._concurrent = greeting


def _death(status: int) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"its process died ({cause})"
