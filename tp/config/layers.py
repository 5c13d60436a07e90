"""Reads the layers of a config: a file with its ``defaults``, and the overrides from the command line."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from pydantic import BaseModel

from tp.config.document import MAX_DEPTH
from tp.config.keys import aliases, annotation_at, choices, section_of, takes_text
from tp.config.node import Key, Node, Place, merge, printable
from tp.config.problems import Problem, show
from tp.config.reader import read_value, read_yaml
from tp.config.values import is_section, typed
from tp.errors import InputError, suggest

_MAX_FILES = 200
SET = Place("--set")


@dataclass(frozen=True)
class Layer:
    path: Path
    node: Node


def read_chain(path: Path, copy_of: Callable[[Path], Path] = Path) -> list[Layer]:
    """A file and all that its ``defaults`` name, lowest first. ``copy_of`` gives the snapshot's copy of a file."""
    layers: list[Layer] = []

    def visit(file: Path, trail: tuple[Path, ...]) -> None:
        node = read_yaml(copy_of(file))
        for entry in _entries(node):
            # Not resolve(): `..` must lead back the way it came, also where a folder is a link.
            parent = Path(os.path.normpath(file.parent / os.path.expanduser(entry.value)))
            if parent in (*trail, file):
                cycle = (*trail, file)[(*trail, file).index(parent) :]
                raise InputError(
                    f"{entry.place}: defaults form a cycle: {' -> '.join(str(Place(p)) for p in (*cycle, parent))}; "
                    "remove one entry"
                )
            if not os.path.isfile(copy_of(parent)):
                hint = suggest(parent.name, (other.name for other in parent.parent.glob("*.y*ml")))
                hint = hint if hint.endswith("?") else "paths start at the folder of the file that names them"
                raise InputError(f"{entry.place}: defaults names {printable(entry.value)}, which is no file; {hint}")
            if len(layers) + len(trail) >= _MAX_FILES:
                raise InputError(f"{entry.place}: defaults lead to more than {_MAX_FILES} files; name fewer")
            visit(parent, (*trail, file))
        layers.append(Layer(file, node.without(["defaults"])))

    visit(Path(os.path.abspath(path)), ())
    return layers


def _entries(node: Node) -> list[Node]:
    given = node.get(["defaults"])
    if given is None or given.to_data() is None:
        return []
    entries: list[Node] = given.value if isinstance(given.value, list) else [given]
    for entry in entries:
        if not isinstance(entry.value, str) or not entry.value:
            raise InputError(f"{entry.place}: defaults takes paths, such as ../../configs/base/grpo_math_1B.yaml")
    return entries


def overridden_key(override: str) -> str:
    """The dotted key of a ``-s key=value``, which may be in one of Hydra's spellings."""
    return re.sub(r"\[(\d+)\]", r".\1", override.partition("=")[0].strip().lstrip("+"))


def read_overrides(
    overrides: Iterable[str], schema: type[BaseModel], flags: Mapping[str, str]
) -> tuple[list[Node], list[Problem]]:
    """A layer for each ``key=value`` or ``--flag=value``. The last use of a name wins; two names must agree."""
    given: dict[str, Node] = {}
    problems = []
    for override in overrides:
        name, equals, text = override.partition("=")
        if name.startswith("--"):
            if name[2:] not in flags:
                problems.append(Problem(Place(name), (), f"this method takes no {name}; leave it out"))
                continue
            layer = Node(text, Place(name)).under(flags[name[2:]].split("."))
        else:
            name = overridden_key(override)
            if not equals or not all(key := name.split(".")) or len(key) > MAX_DEPTH:
                example = "policy.optimizer.kwargs.lr=2e-5"
                problems.append(Problem(SET, (), f"{show(override)} is not of the form key=value, as in {example}"))
                continue
            annotation = annotation_at(schema, aliases(schema).get(name, name).split("."))
            layer = _value(text, annotation, name).under(key)
        given.pop(name, None)
        given[name] = layer
    layers = [canonical(layer, schema)[0] for layer in given.values()]
    problems += canonical(reduce(merge, given.values(), Node({}, SET)), schema)[1]
    for flag, target in flags.items():
        setters = [node for layer in layers if (node := layer.get(target.split(".")))]
        if f"--{flag}" in given and len({show(node.value) for node in setters}) > 1:
            problems.append(Problem(SET, (), f"--{flag} and {target} name one key and disagree; keep one"))
    return layers, problems


def _value(text: str, annotation: object, name: str) -> Node:
    """The shell has done the quoting, so a value is YAML only where it is a list, a mapping or in quotes."""
    only_text = takes_text(annotation) and set(choices(annotation)) <= {str, type(None)}
    stripped = text.strip()
    quoted = len(stripped) > 1 and stripped[0] == stripped[-1] and stripped[0] in "'\""
    if quoted or (stripped.startswith(("[", "{")) and not only_text):
        try:
            return read_value(text, SET)
        except InputError as error:
            if not takes_text(annotation):
                raise InputError(f"--set {printable(name)}{str(error).removeprefix('--set')}") from None
    return Node(text if only_text else stripped, SET, bare=True)


def canonical(layer: Node, schema: type[BaseModel]) -> tuple[Node, list[Problem]]:
    """The layer with every key under its main name, and the pairs of names that disagree."""
    problems = []
    for other, name in aliases(schema).items():
        old = other.split(".")
        node = layer.get(old)
        if node is None:
            continue
        new: Key = tuple(name.split("."))
        annotation = annotation_at(schema, new)
        main = layer.get(new)
        if main and (a := typed(main, annotation)) != (b := typed(node, annotation)):
            where = f" on line {main.place.line}" if main.place.line else ""
            message = f"{other} is {show(b)}, but its other name {name} is {show(a)}{where}; keep one"
            problems.append(Problem(node.place, new, message))
        layer = layer.without(old)
        while (old := old[:-1]) and (emptied := layer.get(old)) and not emptied.value:
            layer = layer.without(old)
        layer = _put(layer, new, node)
    return _without_empty_sections(layer, schema), problems


def _put(layer: Node, key: Key, node: Node) -> Node:
    """Not `merge`, which would use up the layer's ``_override_`` markers."""
    if not key:
        return node
    if layer.to_data() is None:
        return node.under(key)
    if not isinstance(layer.value, dict):
        return layer
    child = _put(layer.value.get(key[0], Node({}, node.place)), key[1:], node)
    return replace(layer, value={**layer.value, key[0]: child})


def _without_empty_sections(layer: Node, schema: type[BaseModel]) -> Node:
    """``grpo:`` with all its lines commented out changes nothing."""
    kept = dict(layer.value)
    for name, child in layer.value.items():
        annotation = schema.model_fields[name].annotation if name in schema.model_fields else None
        if isinstance(child.value, dict) and (section := section_of(annotation)):
            kept[name] = _without_empty_sections(child, section)
        elif child.bare and child.to_data() is None and is_section(annotation):
            del kept[name]
    return replace(layer, value=kept)
