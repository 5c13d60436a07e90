"""Processes that run a user's code apart from the job, so that it can hang or crash without harm."""

import os
import re
import signal
import socket
import subprocess
import sys
import traceback
import zlib
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from tp.errors import InputError
from tp.extend import pickled

START_SECONDS = 600
"""Time to import the code, on a file system that a thousand ranks are reading."""
_MACHINERY = r"^<|/importlib/|/asyncio/|/pkgutil\.py$|/tp/(extend/child|rewards/worker|envs/host)\.py$"
# A new interpreter: a fork would copy the trainer, and multiprocessing's spawn would import the main module again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import serve; serve(int(sys.argv[1]))"


def spawn(module: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Starts the module's function ``serve``, which hands its argument to `connect`."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM.format(module), str(theirs.fileno()), *map(str, sys.path)],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what the code prints must not mix with a command's JSON
            start_new_session=True,
        )
    return process, Connection(ours.detach())


def connect(descriptor: int) -> Connection:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # Slurm warns every process, and the job still has a step to finish
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def load(path: str) -> Any:
    """What an import path names, or ``/folder/file.py:name``."""
    module, _, name = path.rpartition(":")
    if module.endswith(pickled.SUFFIX):
        return pickled.load(Path(module))
    if not module.endswith(".py"):
        return resolve_name(path)
    # Inside a package of its own, a file named math.py or json.py hides nothing, and can import its neighbours.
    file = Path(module)
    package = ModuleType(f"lab_code_{zlib.crc32(bytes(file.parent)):x}")
    package.__path__ = [str(file.parent)]
    sys.modules[package.__name__] = package
    sys.path.append(str(file.parent))
    sys.path += [str(folder.parent) for folder in file.parents[:2] if folder.name == "common"]  # from common import x
    sys.dont_write_bytecode = True
    return getattr(import_module(f"{package.__name__}.{file.stem}"), name)


def describe(error: BaseException) -> str:
    """One line, with the last place in the user's own file."""
    message = " ".join(str(error).split())[:500]
    if isinstance(error, InputError):
        return message
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [f for f in frames if not re.search(_MACHINERY, f.filename)] or frames
    last = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{type(error).__name__}: {message} ({Path(last.filename).name}:{last.lineno})"
