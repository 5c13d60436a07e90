"""A class or function of a script or notebook, as a file that a job can load.

The first line is JSON, with the Python version and an outline of the signatures. Checks read only that, as they read
only the source of a lab's file. The rest is a pickle, which holds bytecode and so fits one version of Python.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

from tp.errors import InputError

SUFFIX = ".pickle"
_FORMAT = 1
_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def write(file: Path, outline: str, payload: bytes) -> None:
    file.write_bytes(json.dumps({"format": _FORMAT, "python": _PYTHON, "outline": outline}).encode() + b"\n" + payload)


def outline(file: Path) -> str:
    """Python source that has the signatures and no bodies."""
    with file.open("rb") as stream:
        try:
            header = json.loads(stream.readline())
            version = header["format"]
            python = header["python"]
            source = header["outline"]
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{file.name} was not written by tp.train; name a .py file") from None
    if version != _FORMAT:
        raise InputError(f"{file.name} was written by a newer tp; upgrade tp")
    if python != _PYTHON:
        raise InputError(
            f"{file.stem} was pickled by {python}, and cannot run on this {_PYTHON} ({sys.executable}); "
            "call tp.train from the job's version of Python, or put the code in a module and give its import path"
        )
    return str(source)


def load(file: Path) -> Any:
    outline(file)
    return pickle.loads(file.read_bytes().partition(b"\n")[2])
