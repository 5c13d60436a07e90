"""Finds components among the installed plugins, the built-in ones included. A broken plugin harms no other."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import invalidate_caches
from importlib.metadata import Distribution, EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from tp.config.node import printable
from tp.errors import InputError, suggest
from tp.extend import hooks, loading

if TYPE_CHECKING:
    from tp.extend.recipe import Recipe

OWN = "tp-slurm"
KINDS = [name.removeprefix("tp_") for name in vars(hooks) if name.startswith("tp_")]
_SHIPPED = {"trl": "tp-trl", "kto": "tp-trl", "verl": "tp-verl", "simpo": "tp-simpo"}
"""The plugins under plugins/, by what their methods' ids start with."""
_pinned: list[Path] = []


def canonical(name: str) -> str:
    """A distribution's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(eq=False)
class Plugin:
    """A distribution with entry points in the group ``tp``. Its modules are imported when first asked."""

    distribution: Distribution
    entries: list[EntryPoint] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What has gone wrong so far. A hook's failure is known once its kind has been asked for."""
    _provided: dict[str, list[Any]] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return canonical(self.distribution.name or self.entries[0].name)

    @property
    def precedence(self) -> int:
        """tp's own names can't be taken over, and nothing that is installed later displaces a job's locked plugin."""
        return 2 if self.name == OWN else int(Path(str(self.distribution.locate_file(""))) in _pinned)

    def provides(self, kind: str) -> list[Any]:
        if kind not in self._provided:
            self._provided[kind] = []
            with self._isolated(f"tp_{kind} failed"):
                self._provided[kind] = [item for manager in self._managers for item in call_hook(manager, kind)]
        return self._provided[kind]

    @cached_property
    def _managers(self) -> list[pluggy.PluginManager]:
        managers = []
        for entry in self.entries:
            with self._isolated(f"{entry.value} cannot be imported"):
                managers.append(register(entry.load()))
        return managers

    @contextmanager
    def _isolated(self, what: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # what a plugin prints must not mix with a command's JSON
                yield
        except (Exception, SystemExit) as error:
            self.problems.append(_one_line(error) if isinstance(error, InputError) else f"{what}: {_one_line(error)}")


def register(module: object) -> pluggy.PluginManager:
    """A manager for this module alone, so that its failures can be told from others'."""
    manager = pluggy.PluginManager("tp")
    manager.add_hookspecs(hooks)
    manager.register(module)
    implemented = [caller.name for caller in manager.get_hookcallers(module) or () if caller.get_hookimpls()]
    try:
        manager.check_pending()
    except pluggy.PluginValidationError:
        known = [f"tp_{kind}" for kind in KINDS]
        unknown = min(set(implemented) - set(known))
        raise InputError(f"unknown hook {unknown}; {suggest(unknown, known)}") from None
    if not implemented:
        raise InputError("it implements no hook; put @tp.hookimpl above a function such as tp_rewards")
    return manager


def call_hook(manager: pluggy.PluginManager, kind: str) -> list[Any]:
    # The types are compared by name, since importing them all would slow down every command.
    wanted = getattr(hooks, f"tp_{kind}").__annotations__["return"]
    items = []
    for result in getattr(manager.hook, f"tp_{kind}")():
        offered = result if isinstance(result, Iterable) else [None]
        for item in offered:
            typed = any(base.__name__ in re.findall(r"\w+", wanted)[1:] for base in type(item).__mro__)
            if not (typed and isinstance(name := getattr(item, "name", None), str) and name):
                raise InputError(f"tp_{kind} must return a {wanted}, each with a name")
            items.append(item)
    return items


@cache
def plugins() -> list[Plugin]:
    found: dict[int, Plugin] = {}
    for entry in entry_points(group="tp"):
        if entry.dist:
            found.setdefault(id(entry.dist), Plugin(entry.dist)).entries.append(entry)
    return list(found.values())


@cache
def _claims(kind: str) -> dict[str, list[tuple[Plugin, Any]]]:
    """Who provides each name and alias."""
    claims: dict[str, list[tuple[Plugin, Any]]] = {}
    for plugin in plugins():
        for item in plugin.provides(kind):
            for name in dict.fromkeys((item.name, *getattr(item, "aliases", ()))):
                claims.setdefault(name, []).append((plugin, item))
    return claims


def _winner(claims: list[tuple[Plugin, Any]]) -> tuple[Plugin, Any] | None:
    if len(claims) == 1:
        return claims[0]
    first, second, *_ = sorted(claims, key=lambda claim: -claim[0].precedence)
    return first if first[0].precedence > second[0].precedence else None


@cache
def _named(kind: str) -> dict[str, Any]:
    return {name: won[1] for name, claims in _claims(kind).items() if (won := _winner(claims))}


@cache
def components(kind: str) -> dict[str, Any]:
    """Every usable component of a kind, by name. The kind is a hook's name without ``tp_``."""
    return {name: item for name, item in _named(kind).items() if name == item.name}


def faults(plugin: Plugin) -> list[str]:
    """All that is wrong with a plugin, the names that it loses to another included."""
    lost = [
        _clash(kind, name)
        for kind in KINDS
        for name, claims in _claims(kind).items()
        if len(claims) > 1 and plugin in dict(claims) and (_winner(claims) or [None])[0] is not plugin
    ]
    return list(dict.fromkeys(plugin.problems + lost))


def _clash(kind: str, name: str) -> str:
    claims = _claims(kind)[name]
    owners = " and by ".join(sorted(plugin.name for plugin, _ in claims))
    fate = f"that of {won[0].name} is used" if (won := _winner(claims)) else "remove one with `tp plugin remove`"
    return printable(f"the name {name} in tp_{kind} is provided by {owners}; {fate}")


def contested(kind: str, name: str) -> list[str]:
    """A warning, where the name is used although another plugin provides it too."""
    return [_clash(kind, name)] if len(_claims(kind).get(name, ())) > 1 else []


def missing(kind: str, name: str, message: str) -> InputError:
    """The error for a name that is not among the `components`: the message, or what a plugin has to do with it."""
    if name in _claims(kind):
        return InputError(_clash(kind, name))
    broken = [f"the plugin {plugin.name} is broken: {plugin.problems[0]}" for plugin in plugins() if plugin.problems]
    return InputError(printable(message) + (f" ({'; '.join(broken)})" if broken else ""))


def load(kind: str, name: str, path: str) -> Any:
    """What one of a registered component's paths names. A failure says which plugin is at fault."""
    try:
        with redirect_stdout(sys.stderr):
            return loading.load(path)
    except (Exception, SystemExit) as error:  # a plugin's module can raise anything
        winner = _winner(_claims(kind)[name]) if name in _claims(kind) else None
        owner = f" of the plugin {winner[0].name}" if winner else ""
        raise InputError(f"{path}, for {name}{owner}, cannot be imported: {_one_line(error)}") from None


def find_recipe(name: str) -> Recipe:
    """The method with this id or alias. A bare name such as ``grpo`` means ``tp/grpo``, or else ``NAME/NAME``."""
    meant = [name] if "/" in name else [f"tp/{name}", name, f"{name}/{name}"]
    full = next((one for one in meant if one in _claims("recipes")), meant[0])
    if full in (known := _named("recipes")):
        return known[full]
    shipped = _SHIPPED.get(name.partition("/")[0])
    if shipped and all(plugin.name != shipped for plugin in plugins()):
        raise InputError(printable(f"{name} needs the plugin {shipped}; install it with {install_command(shipped)}"))
    raise missing("recipes", full, f"unknown method {name}; {suggest(full, known)}")


def install_command(name: str) -> str:
    """By path, since a package of that name in an index may be a stranger's."""
    folder = Path(__file__).parents[2] / "plugins" / name
    if folder.is_dir():
        return f"`pip install {shlex.quote(str(folder))}`"
    return f"`pip install ./plugins/{name}` in tp's repository"


def pin(folder: Path) -> None:
    """From here on, the distributions in this folder take the place of those that are installed."""
    if folder in _pinned or not folder.is_dir():
        return
    _pinned.append(folder)
    sys.path.insert(0, str(folder))
    _unload(folder)


def _unload(folder: Path) -> None:
    packages = {path.name.partition(".")[0] for path in folder.iterdir()}
    for module in [module for module in sys.modules if module.partition(".")[0] in packages]:
        del sys.modules[module]
    forget()


@contextmanager
def pins_undone() -> Iterator[None]:
    """After it, the installed distributions count again in place of those that `pin` brought in within it."""
    before = len(_pinned)
    try:
        yield
    finally:
        while len(_pinned) > before:
            folder = _pinned.pop()
            sys.path.remove(str(folder))
            _unload(folder)


def forget() -> None:
    """Makes the next question look at the installed distributions again."""
    invalidate_caches()
    for cached in (plugins, _claims, _named, components):
        cached.cache_clear()


def _one_line(error: BaseException) -> str:
    text = printable(" ".join(str(error).split())[:500])
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"
