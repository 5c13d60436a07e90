"""A method's config as a dict, and such a dict as an experiment's files."""

import os
import shutil
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tp.api.code import Code
from tp.config.document import MAX_DEPTH
from tp.config.node import Key, dotted
from tp.config.writer import to_yaml
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.extend.registry import components, find_recipe
from tp.lab.lab import Experiment, Lab
from tp.lab.lock import Lock
from tp.lab.resolve import resolve
from tp.lab.scaffold import init_lab, new_experiment

_METHOD = "method"
_OWN = "tp/"


def get_algorithm_config(method: str) -> dict[str, Any]:
    """Every key of a method such as ``reinforce`` or ``sft``, with the value that it has in a new experiment."""
    recipe = find_recipe(method)
    with TemporaryDirectory() as root:
        init_lab(Path(root))
        config = resolve(new_experiment(Lab(Path(root)), "new", recipe, Lock.of(recipe)), validate=False).stored
    return config if recipe.name.startswith(_OWN) else {_METHOD: recipe.name, **config}


def recipe_of(config: Mapping[str, Any]) -> Recipe:
    """tp's own methods are told by their keys. Those of plugins may have the same keys, and so have to be named."""
    if _METHOD in config:
        return find_recipe(str(config[_METHOD]))
    own = [recipe for name, recipe in components("recipes").items() if name.startswith(_OWN)]
    known = [len(config.keys() & recipe.load_schema().model_fields.keys()) for recipe in own]
    if known.count(max(known)) > 1:
        raise InputError(f'config: its keys do not say which method it is for; add one such as "{_METHOD}": "sft"')
    return own[known.index(max(known))]


def write_experiment(lab: Lab, name: str, recipe: Recipe, config: Mapping[str, Any]) -> Experiment:
    if "defaults" in config:
        raise InputError("config: defaults is for files; start from get_algorithm_config(), or use `tp submit`")
    if lacking := [file for file in recipe.files if not os.path.isfile(file)]:
        raise InputError(f"{recipe.name} needs your {lacking[0]}; put it in the working directory")
    experiment = new_experiment(lab, name, recipe, Lock.of(recipe))
    for file in recipe.files:
        shutil.copy(file, experiment.folder / file)
    values = _plain({key: value for key, value in config.items() if key != _METHOD}, (), Code(experiment.folder))
    experiment.config_file.write_text(to_yaml(values), encoding="utf-8")
    return experiment


def _plain(value: Any, key: Key, code: Code) -> Any:
    """What YAML can hold. Code becomes the name of its file, also where it is a mapping's key."""
    if len(key) > MAX_DEPTH:
        raise InputError(f"config: {dotted(key[:3])} is nested too deeply; does it hold itself?")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))  # an enum's value, and not its name
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        named = ((_plain(name, key, code), item) for name, item in value.items())
        return {name: _plain(item, (*key, name), code) for name, item in named}
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, index), code) for index, item in enumerate(value)]
    if callable(value):
        return code.reference(value, f"config: {dotted(key)}")
    raise InputError(
        f"config: {dotted(key)} is of type {type(value).__name__}; "
        "give text, a number, a path, a list, a dict, a function, or a class and not its instance"
    )
