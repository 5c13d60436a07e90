"""The one loader of a component's code, of any kind. It also says in one line where that code has failed."""

import re
import sys
import traceback
import zlib
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from tp.errors import InputError
from tp.extend import pickled

_MACHINERY = r"^<|/importlib/|/asyncio/|/pkgutil\.py$|/tp/(extend/loading|rewards/worker|envs/host|envs/agent)\.py$"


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
    sys.path += [str(folder.parent) for folder in file.parents[1:2] if folder.name == "experiments"]  # there too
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
