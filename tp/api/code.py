"""Turns the classes and functions in a config into files that the job can load."""

import inspect
import json
import keyword
import pickletools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from os.path import realpath
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tp.config.secrets import SECRET_TEXT
from tp.errors import InputError
from tp.extend import pickled

_FOLDER = "code"
_PLAIN = ("int", "float", "str", "bool")
_FIND = """
import importlib.util, json, sys
specs = map(importlib.util.find_spec, sys.argv[1:])
print(json.dumps([spec and (spec.origin or '') for spec in specs]))
"""


@dataclass
class Code:
    experiment: Path
    _written: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def reference(self, thing: Callable[..., Any], key: str) -> str:
        """What a config writes for it, as for a file of the lab."""
        stem = re.sub(r"\W", "", getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__))
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else "function"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in names if self._written.get(name, thing) is thing)
        path = f"{_FOLDER}/{name}{pickled.SUFFIX}"
        if name not in self._written:
            (self.experiment / _FOLDER).mkdir(exist_ok=True)
            pickled.write(self.experiment / path, _outline(thing, name), _pickle(thing, key))
            self._written[name] = thing
        return f"{path}:{name}"


def _pickle(thing: object, what: str) -> bytes:
    try:
        with _by_value(_own_modules()):
            payload: bytes = cloudpickle.dumps(thing)
    except Exception as error:  # an object's own __reduce__ can raise anything
        fix = "make such an object inside it, and not in a global variable"
        raise InputError(f"{what} cannot be sent to the job ({error}); {fix}") from None
    if any(isinstance(value, str) and SECRET_TEXT.search(value) for _, value, _ in pickletools.genops(payload)):
        raise InputError(f"{what} holds what looks like a secret, which the run would store; read it from os.environ")
    return payload


def _own_modules() -> list[ModuleType]:
    """Those that the job's Python would not find, or would take for another, such as the script's neighbours."""
    loaded = {name: module for name, module in sys.modules.copy().items() if "." not in name and name != "__main__"}
    specs = {name: spec for name, module in loaded.items() if (spec := getattr(module, "__spec__", None))}
    origins = {name: spec.origin or "" for name, spec in specs.items() if spec.name == name != "tp"}
    answer = subprocess.check_output([sys.executable, "-P", "-c", _FIND, *origins]).splitlines()[-1]
    found = dict(zip(origins, json.loads(answer), strict=True))
    return [
        loaded[name] for name, there in found.items() if there is None or realpath(there) != realpath(origins[name])
    ]


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _outline(thing: Callable[..., Any], name: str) -> str:
    if not isinstance(thing, type):
        return f"def {name}({', '.join(_parameters(thing))}): ..."
    # It stands alone, so it has all that the class inherits.
    bases = [base.__name__ for base in thing.__mro__[1:] if base.__name__.isidentifier()]
    members = sorted({*dir(thing)} - {*getattr(thing, "__abstractmethods__", ())})
    methods = [member for member in members if member[0] != "_" and callable(getattr(thing, member, None))]
    lines = [f"def __init__({', '.join(['self', *_parameters(thing)])}): ..."]
    lines += [f"def {method}(self): ..." for method in methods]
    return "\n    ".join([f"class {name}({', '.join(bases)}):", *lines])


def _parameters(thing: Callable[..., Any]) -> list[str]:
    """As source, with only what a check reads: the names, the plain types, and whether there is a default."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # it is written in C
        return ["first=...", "**options"]
    words: list[str] = []
    for one in parameters:
        kind = getattr(one.annotation, "__name__", one.annotation)
        if one.kind == one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(one.kind.name, "")
        annotation = f": {kind}" if kind in _PLAIN else ""
        default = "" if one.default is one.empty else " = ..."
        words.append(f"{stars}{one.name}{annotation}{default}")
    return words
