"""A sandbox's first process. It forks a worker for the model's code, and holds that to the limits.

It reads requests and writes results, a line of JSON each. It uses only the standard library of Python 3.8, which an
image may have. As process 1 of its namespace it cannot be killed from inside, and its end is that of all the others.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import json
import os
import resource
import select
import signal
import site
import sys
import time
import types
from contextlib import suppress

TYPE_CHECKING = False  # typing takes as long to import as a small program takes to run
if TYPE_CHECKING:
    from typing import Any

_POLL_SECONDS = 0.01
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_MOST_OPEN_FILES = 64


class Worker:
    """After the fork, ``pid`` is 0 in the worker itself."""

    def __init__(self, stdin: str) -> None:
        self.token = os.urandom(16).hex().encode()
        """The worker writes it when it has reached the end, which exiting or printing cannot imitate."""
        name = f".stdin-{self.token[:8].decode()}"
        with open(name, "wb+") as given:
            os.unlink(name)
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            (out, its_out), (err, its_err), (done, its_done), (its_cells, cells) = (os.pipe() for _ in range(4))
            self.pid = os.fork()
            if not self.pid:
                for number, descriptor in enumerate((given.fileno(), its_out, its_err)):
                    os.dup2(descriptor, number)
        for descriptor in (its_out, its_err, *((its_done, its_cells) if self.pid else (out, err, done, cells))):
            os.close(descriptor)
        self.out, self.err = out, err
        self.done, self.cells = (done, cells) if self.pid else (its_done, its_cells)

    def watch(self, limits: dict[str, Any]) -> dict[str, str]:
        """Until it has finished, left, or passed a limit."""
        read = {self.out: bytearray(), self.err: bytearray(), self.done: bytearray()}
        open_pipes = list(read)
        deadline = time.monotonic() + limits["seconds"]
        look_at = time.monotonic() + _POLL_SECONDS
        end = None
        while True:
            # Once it has ended, only what is in the pipes already is read.
            ready = select.select(open_pipes, [], [], 0 if end else _POLL_SECONDS if open_pipes else 0.0005)[0]
            for pipe in ready:
                more = os.read(pipe, 1 << 16)
                read[pipe] += more
                if not more:
                    open_pipes.remove(pipe)
            if sum(map(len, read.values())) > limits["output_kib"] << 10:
                end = "output"
                break
            if end and not ready:
                break
            if time.monotonic() > deadline:
                end = "time"
                break
            if end is None and time.monotonic() > look_at:
                end = _passed_limit(limits)
                look_at = time.monotonic() + _POLL_SECONDS
            end = end or ("finished" if self.token in read[self.done] else self._exit())
        if end in ("exited", "failed") and self.token in read[self.done]:
            end = "finished"
        if end in ("finished", "exited"):  # it may have been quicker than the first look
            end = _passed_limit(limits) or end
        stdout, stderr = (read[pipe].decode(errors="replace") for pipe in (self.out, self.err))
        return {"end": end, "stdout": stdout, "stderr": stderr}

    def _exit(self) -> str | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return None if not pid else "failed" if status else "exited"

    def end(self) -> None:
        """With all that it has started."""
        while True:
            for pid in [-1] if os.getpid() == 1 else _descendants():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            try:
                os.wait()
            except ChildProcessError:
                break
        for descriptor in (self.out, self.err, self.done, self.cells):
            os.close(descriptor)


def _descendants() -> dict[int, list[bytes]]:
    """The fields of each one's stat, from its state on."""
    stats = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            stats[int(name)] = file.read().rpartition(b")")[2].split()
    found: dict[int, list[bytes]] = {}
    parents = {os.getpid()}
    while parents:
        children = {pid: stat for pid, stat in stats.items() if stat and int(stat[1]) in parents and pid not in found}
        found.update(children)
        parents = set(children)
    return found


def _passed_limit(limits: dict[str, Any]) -> str | None:
    stats = _descendants().values()
    if sum(int(stat[17]) for stat in stats) > limits["processes"]:
        return "processes"
    memory = sum(int(stat[21]) for stat in stats) * resource.getpagesize()
    for folder in ("/tmp", "/dev") if os.getpid() == 1 else ():  # both are in memory
        disk = os.statvfs(folder)
        memory += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return "memory" if memory > limits["memory_mib"] << 20 else None


def _confine(limits: dict[str, Any]) -> None:
    """The kernel's own limits, which hold between two looks."""
    memory = limits["memory_mib"] << 20
    most = {resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: memory, resource.RLIMIT_CORE: 0}
    most[resource.RLIMIT_NOFILE] = _MOST_OPEN_FILES
    # An older kernel counts all of the user's processes, also those outside.
    if os.getppid() == 1 and [int(part) for part in os.uname().release.split(".")[:2]] >= [5, 14]:
        most[resource.RLIMIT_NPROC] = 2 * limits["processes"] + 8
    for kind, value in most.items():
        with suppress(ValueError):  # the job's own limit is lower still
            resource.setrlimit(kind, (value, value))


class _Stricter(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        """Checks that never reach an assert would pass any code."""
        self.generic_visit(node)
        node.test = ast.Call(ast.Name("_asserted_", ast.Load()), [node.test], [])
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """An object that equals everything would pass every check of the form ``a == b``."""
        self.generic_visit(node)
        if len(node.ops) > 1 or not isinstance(node.ops[0], ast.Eq):
            return node
        return ast.Call(ast.Name("_equal_", ast.Load()), [node.left, *node.comparators], [])


def _equal(left: Any, right: Any) -> Any:
    for side in (left, right):
        with suppress(Exception):
            if (side == object()) is True:
                return False
    return left == right


def _module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    return vars(module)


def _work(worker: Worker, request: dict[str, str]) -> None:
    sys.argv = ["solution.py"]
    site.setquit()
    if "cell" in request:
        _notebook(worker)
    elif "checks" not in request:
        exec(compile(request["source"], "solution.py", "exec"), _module("__main__"))
    else:
        _check(worker, request["source"], request["checks"])


def _check(worker: Worker, source: str, checks: str) -> None:
    """A block under `if __name__ == "__main__"` runs in the checks, and not in the source."""
    reached = False

    def asserted(value: Any) -> Any:
        nonlocal reached
        reached = True
        return value

    compiled = compile(ast.fix_missing_locations(_Stricter().visit(ast.parse(checks))), "tests.py", "exec")
    run, write, untouched = exec, os.write, dict(vars(builtins))
    names = _module("solution")
    run(compile(source, "solution.py", "exec"), names)
    vars(builtins).update(untouched)
    sys.modules["__main__"] = sys.modules["solution"]
    names.update(__name__="__main__", _equal_=_equal, _asserted_=asserted)
    run(compiled, names)
    if reached:
        write(worker.done, worker.token)


def _notebook(worker: Worker) -> None:
    import traceback

    names = _module("__main__")
    with open(worker.cells, "rb") as cells:
        for line in cells:
            try:
                body = ast.parse(json.loads(line), "<cell>").body
                shown = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
                exec(compile(ast.Module(body, []), "<cell>", "exec"), names)
                exec(compile(ast.Interactive(shown), "<cell>", "single"), names)
            except Exception as error:
                print("".join(traceback.format_exception_only(type(error), error)), end="", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os.write(worker.done, worker.token)


def main() -> None:
    limits = json.loads(sys.argv[1])
    sys.path[:] = [*filter(None, sys.path), *limits["packages"]]
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that the code cannot reach this process's memory or pipes
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    notebook = None
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "w") as results:
        print("{}", file=results, flush=True)
        for line in requests:
            request = json.loads(line)
            worker = notebook or Worker(request.get("stdin", ""))
            if not worker.pid:
                break
            if "cell" in request:
                with suppress(BrokenPipeError), open(worker.cells, "w", closefd=False) as cells:
                    print(json.dumps(request["cell"]), file=cells)
            result = worker.watch(limits)
            notebook = worker if "cell" in request and result["end"] == "finished" else None
            if notebook is None:
                worker.end()
            print(json.dumps(result), file=results, flush=True)
        else:
            if notebook:
                notebook.end()
            os._exit(0)
    # The worker goes on from here, without those two files, and ends as any program does.
    _confine(limits)
    _work(worker, request)


if __name__ == "__main__":
    main()
