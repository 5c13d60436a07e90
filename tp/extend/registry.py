"""Finds components among the installed plugins, the built-in ones included."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import pluggy

from tp.errors import InputError, suggest
from tp.extend import hooks

if TYPE_CHECKING:
    from tp.extend.recipe import Recipe


@cache
def _plugins() -> pluggy.PluginManager:
    plugins = pluggy.PluginManager("tp")
    plugins.add_hookspecs(hooks)
    plugins.load_setuptools_entrypoints("tp")
    return plugins


@cache
def components(kind: str) -> dict[str, Any]:
    """Every component of a kind, by name. The kind is a hook's name without ``tp_``."""
    return {item.name: item for items in getattr(_plugins().hook, f"tp_{kind}")() for item in items}


def find_recipe(name: str) -> Recipe:
    """The method with this id or alias. A bare name such as ``grpo`` means ``tp/grpo``."""
    known = {alias: recipe for recipe in components("recipes").values() for alias in (recipe.name, *recipe.aliases)}
    full = name if "/" in name else f"tp/{name}"
    if full not in known:
        raise InputError(f"unknown method {name}; {suggest(full, known)}")
    return known[full]
