"""How a config names a component of any kind: a reward, an environment or a part of self-play.

| Name | Stands for |
|---|---|
| ``math`` | What a plugin has registered under that name |
| ``common/rewards/style.py:brief`` | Code in the lab |
| ``package.module:brief`` | Code that is installed |

Such code is read and not run, so validation imports none of it. `tp.extend.loading` runs it.
"""

import ast
import re
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from tp.config.schema import Context
from tp.errors import InputError, suggest
from tp.extend import pickled

_FILES = (".py", pickled.SUFFIX)
_MOST_HOPS = 8
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")


@dataclass(frozen=True)
class NamedCode:
    """``WHERE:WANTED``, and the source that stands there."""

    where: str
    wanted: str
    """Empty where only a file is named."""
    module: str
    """The file's absolute path, or the module's name."""
    stem: str
    statements: list[ast.stmt]

    def path_of(self, name: str) -> str:
        """For `tp.extend.loading.load`."""
        return f"{self.module}:{name}"


def is_local(name: str) -> bool:
    return name.endswith(_FILES) or name.rpartition(":")[0].endswith(_FILES)


def names_code(name: str) -> bool:
    return is_local(name) or _IMPORT_PATH.fullmatch(name) is not None


def read_code(name: str, folder: str, context: Context) -> NamedCode:
    """A file may also be named as it is in the lab's ``folder``."""
    where, _, wanted = (name, "", "") if name.endswith(_FILES) else name.rpartition(":")
    if is_local(name):
        file = _file_in_lab(where, folder, context)
        return NamedCode(where, wanted, str(file.resolve()), file.stem, _parse(file))
    return _read_installed(where, wanted, instead=f"{folder}/FILE.py:{wanted}")


def _read_installed(module: str, wanted: str, instead: str, hops: int = _MOST_HOPS) -> NamedCode:
    """Where the module only imports that name, as a package's ``__init__.py`` does, it follows the import."""
    file = installed_file(module, instead)
    if file.suffix != ".py":
        raise InputError(f"{module} has no Python source to check; name the module that defines {wanted}")
    statements = _parse(file)
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
    for node in imports:
        for alias in node.names:
            if (alias.asname or alias.name) == wanted and hops > 0:
                source = resolve_name("." * node.level + (node.module or ""), package)
                return _read_installed(source, alias.name, instead, hops - 1)
    return NamedCode(module, wanted, module, module.rpartition(".")[2], statements)


def installed_file(module: str, instead: str) -> Path:
    """`find_spec` alone would import the packages above the module."""
    top, *parts = module.split(".")
    spec: ModuleSpec | None = None if top == "__main__" else find_spec(top)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        raise InputError(f"the job could not import {module}; install it, or write {instead}")
    return Path(spec.origin or "")


def suggest_component(name: str, registered: list[str], folder: str, context: Context) -> str:
    module, _, last = name.rpartition(".")
    if _IMPORT_PATH.fullmatch(f"{module}:{last}"):
        return f"for installed code, write {module}:{last}"
    files = [f"{folder}/{file.name}" for file in (context.lab / folder).glob("[!_]*.py")]
    meant = f"{folder}/{name}.py"
    return suggest(meant if meant in files else name, [*registered, *files])


def _file_in_lab(path: str, folder: str, context: Context) -> Path:
    places = (context.locate(path), context.folder / folder / path, context.lab / folder / path)
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        others = [f"{folder}/{other.name}" for other in (context.lab / folder).glob("*.py")]
        raise InputError(f"there is no file {path}; {suggest(path, others) if others else f'put it in {folder}/'}")
    if "." in file.stem:
        raise InputError(f"Python cannot import {file.name}, which has a dot in its name; rename it")
    return file


def _parse(file: Path) -> list[ast.stmt]:
    try:
        return ast.parse(pickled.outline(file) if file.suffix == pickled.SUFFIX else file.read_bytes()).body
    except SyntaxError as error:
        raise InputError(f"{file}:{error.lineno or 1}: is not valid Python: {error.msg}") from None
    except ValueError as error:
        raise InputError(f"{file}:1: is not valid Python: {error}") from None
