"""The worker processes of one reward. One that hangs or dies is replaced, and costs only the tasks that it held.

One that is killed from outside costs nothing, since that says nothing about its tasks: they get a second try.
"""

import math
import signal
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait

from tp.errors import InputError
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


class _Queue:
    """The tasks of one call that no worker holds."""

    def __init__(self, count: int) -> None:
        self._waiting = deque(range(count))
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
    """A plain reward gets up to ``size`` processes, a task each. An async one gets one, with ``concurrency`` tasks."""

    def __init__(self, name: str, spec: Spec, size: int, concurrency: int) -> None:
        self.name = name
        self.spec = spec
        self.first_traceback: str | None = None
        self._size = size
        self._concurrency = concurrency
        self._concurrent = False
        self._workers = [_Worker(spec)]

    def has_loaded(self, within: float) -> bool:
        """Or has failed to, which `wait_until_loaded` then says."""
        return bool(wait([self._workers[0].connection], within))

    def wait_until_loaded(self) -> None:
        while not self._workers[0].ready:
            wait([self._workers[0].connection], START_SECONDS)
            self._greet(self._workers[0])

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    def run(self, tasks: list[list[Completion]]) -> list[Outcome]:
        queue = _Queue(len(tasks))
        outcomes = dict[int, Outcome]()
        try:
            while len(outcomes) < len(tasks):
                self._hand_out(tasks, queue)
                soonest = min(worker.deadline() for worker in self._workers)
                wait([worker.connection for worker in self._workers], min(max(0, soonest - time.monotonic()), 60))
                for worker in list(self._workers):
                    outcomes.update(self._collect(worker, tasks, queue))
        except BaseException:
            self.close()  # or their late answers would be taken for those of the next call
            raise
        return [outcomes[task] for task in range(len(tasks))]

    def _hand_out(self, tasks: list[list[Completion]], queue: _Queue) -> None:
        """A task goes only to a worker that can begin it at once, so waiting never counts against its limit."""
        capacity, size, grace = (self._concurrency, 1, GRACE) if self._concurrent else (1, self._size, 0)
        for worker in self._workers:
            while worker.ready and len(worker.deadlines) < capacity:
                task = queue.take(worker)
                if task is None:
                    break
                try:
                    worker.connection.send((task, tasks[task]))
                except ConnectionError:
                    queue.put_back(task)
                    break  # it died while idle; collecting replaces it
                worker.deadlines[task] = time.monotonic() + self.spec.limit(tasks[task]) + grace
        starting = sum(not worker.ready for worker in self._workers)
        for _ in range(min(size - len(self._workers), len(queue) - starting)):
            self._workers.append(_Worker(self.spec))

    def _collect(self, worker: _Worker, tasks: list[list[Completion]], queue: _Queue) -> dict[int, Outcome]:
        late = time.monotonic() >= worker.deadline()
        if not worker.ready:
            if late or worker.connection.poll():
                self._greet(worker)
            return {}
        if worker.connection.poll():
            try:
                answer: Answer = worker.connection.recv()
            except (EOFError, OSError):  # the second also where it died in the middle of an answer
                return self._bury(worker, queue)
            del worker.deadlines[answer.task]
            self.first_traceback = self.first_traceback or answer.traceback
            return {answer.task: answer.outcome}
        if not late:
            return {}
        self._workers.remove(worker)
        worker.kill()
        return {task: self.spec.too_slow(tasks[task]) for task in worker.deadlines}

    def _bury(self, worker: _Worker, queue: _Queue) -> dict[int, Outcome]:
        """The tasks that have failed with a worker that died."""
        self._workers.remove(worker)
        status = worker.kill(_SECONDS_TO_EXIT)  # at once, the status could be that of this very kill
        failed = dict[int, Outcome]()
        for task in worker.deadlines:
            if status not in _FROM_OUTSIDE or not queue.retry(task):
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
