"""The worker processes of one reward. One that hangs or dies is replaced, and costs only the tasks that it held."""

import math
import signal
import time
from collections import deque
from multiprocessing.connection import wait

from tp.errors import InputError
from tp.extend.reward import Completion
from tp.process.workers import START_SECONDS, spawn
from tp.rewards.worker import GRACE, Outcome, Spec


class _Worker:
    def __init__(self, spec: Spec) -> None:
        self.process, self.connection = spawn("tp.rewards.worker")
        self.connection.send(spec)
        self.ready = False
        self.started = time.monotonic()
        self.deadlines: dict[int, float] = {}
        """For each task that it holds."""

    def deadline(self) -> float:
        return min(self.deadlines.values(), default=math.inf) if self.ready else self.started + START_SECONDS

    def kill(self) -> int:
        """Ends it and whatever it started, and gives its exit status."""
        self.process.end()
        self.connection.close()
        return self.process.returncode or 0


class RewardPool:
    """A plain reward gets up to ``size`` processes, a task each. An async one gets one, with ``concurrency`` tasks."""

    def __init__(self, name: str, spec: Spec, size: int, concurrency: int) -> None:
        self.name = name
        self.spec = spec
        self._size = size
        self._concurrency = concurrency
        self._concurrent = False
        self._workers = [_Worker(spec)]

    def has_loaded(self, within: float) -> bool:
        """Or has failed to, which `wait_until_loaded` then says at once."""
        return bool(wait([self._workers[0].connection], within))

    def wait_until_loaded(self) -> None:
        wait([self._workers[0].connection], START_SECONDS)
        self._greet(self._workers[0])

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    def run(self, tasks: list[list[Completion]]) -> list[Outcome]:
        waiting = deque(range(len(tasks)))
        outcomes = dict[int, Outcome]()
        try:
            while len(outcomes) < len(tasks):
                self._hand_out(tasks, waiting)
                soonest = min(worker.deadline() for worker in self._workers)
                wait([worker.connection for worker in self._workers], min(max(0, soonest - time.monotonic()), 60))
                for worker in list(self._workers):
                    outcomes.update(self._collect(worker, tasks))
        except BaseException:
            self.close()  # or their late answers would be taken for those of the next call
            raise
        return [outcomes[task] for task in range(len(tasks))]

    def _hand_out(self, tasks: list[list[Completion]], waiting: deque[int]) -> None:
        """A task goes only to a worker that can begin it at once, so waiting never counts against its limit."""
        capacity, size, grace = (self._concurrency, 1, GRACE) if self._concurrent else (1, self._size, 0)
        for worker in self._workers:
            while worker.ready and waiting and len(worker.deadlines) < capacity:
                task = waiting[0]
                try:
                    worker.connection.send((task, tasks[task]))
                except ConnectionError:
                    break  # it died while idle; collecting replaces it
                worker.deadlines[waiting.popleft()] = time.monotonic() + self.spec.limit(tasks[task]) + grace
        starting = sum(not worker.ready for worker in self._workers)
        for _ in range(min(size - len(self._workers), len(waiting) - starting)):
            self._workers.append(_Worker(self.spec))

    def _collect(self, worker: _Worker, tasks: list[list[Completion]]) -> dict[int, Outcome]:
        late = time.monotonic() >= worker.deadline()
        if not worker.ready:
            if late or worker.connection.poll():
                self._greet(worker)
            return {}
        try:
            if worker.connection.poll():
                task, outcome = worker.connection.recv()
                del worker.deadlines[task]
                return {task: outcome}
            if not late:
                return {}
            died = False
        except (EOFError, ConnectionError):
            died = True
        self._workers.remove(worker)
        status = worker.kill()
        cause = f"its process died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        return {task: cause if died else self.spec.too_slow(tasks[task]) for task in worker.deadlines}

    def _greet(self, worker: _Worker) -> None:
        try:
            greeting = worker.connection.recv() if worker.connection.poll() else f"it took over {START_SECONDS} s"
        except (EOFError, ConnectionError):
            greeting = "its process died"
        if isinstance(greeting, str):
            raise InputError(f"the reward {self.name} cannot be loaded: {greeting}")
        worker.ready, self._concurrent = True, greeting
