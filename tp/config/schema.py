"""How settings are declared. A default, a range and a description stand here once, for every use."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from glob import escape, iglob
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

READER = 2


@dataclass(frozen=True)
class Finding:
    """What a check found. ``key`` is dotted and relative to the section that was checked."""

    key: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Context:
    """What a check may know besides its own section."""

    folder: Path
    """The experiment's folder, where relative paths start."""
    lab: Path
    """The lab's root, or the snapshot's on a node."""
    devices: int | None = None
    """How many ranks the job has, or None where no profile is known."""
    devices_per_node: int | None = None
    elsewhere: tuple[Path, ...] = ()
    """On a node, the experiment's folder and the lab that the snapshot was taken of, for data that it left out."""
    samplers: int = 0
    """How many of the devices are a separate rollout pool."""
    device: str | None = None
    """On the login node, the profile's kind of device: ``cuda`` or ``cpu``."""
    _reader: int = READER
    """The version of tp's reading of rows with which the run began. A run keeps it, and so keeps its rows."""
    _revisions: tuple[tuple[str, str], ...] = ()
    """The revision that the config asks for, by a model's id."""
    _commits: tuple[tuple[str, str], ...] = ()
    """What a revision on Hugging Face stood for when the run was submitted, by ``NAME@REVISION``."""
    _moves: tuple[tuple[str, str], ...] = ()
    """Absolute paths, each with the place where it is now: in the snapshot, or in a lab that has moved."""

    def locate(self, path: str) -> Path:
        """A relative path or glob starts at the experiment's folder or, where nothing is there, at the lab's root."""
        path = self._moved(path)
        for base in (self.folder, self.lab, *self.elsewhere):
            if os.path.exists(base / path) or any(iglob(os.path.join(escape(str(base)), path), recursive=True)):
                return base / path
        return self.folder / path

    def _moved(self, path: str) -> str:
        path = os.path.expanduser(path)
        for old, new in self._moves:
            if f"{path}/".startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path


class NotKnownYet(AttributeError):
    """A setting was read whose value is wrong, or one that only the node will know."""


class Section(BaseModel):
    """A mapping in a config. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    if not TYPE_CHECKING:  # mypy would take it to mean that any attribute exists

        def __getattr__(self, name: str) -> Any:
            if name in type(self).model_fields:
                raise NotKnownYet(name)
            return super().__getattr__(name)

        def __iter__(self) -> Any:
            return ((name, getattr(self, name)) for name in type(self).model_fields)

    @classmethod
    def variant(cls, given: Mapping[str, str]) -> "type[Section]":
        """The schema of a mapping with these scalars in it, where one of them names a plugin that adds keys."""
        return cls

    def check(self, context: Context) -> Iterable[Finding]:
        """Checks that span several keys or look at files.

        Every value that a check can read has the right type and range. It ends where it reads one that is wrong or
        not known yet.
        """
        return ()

    def fetch(self, context: Context) -> None:
        """Downloads what the job will read. It runs on the login node, since compute nodes may be offline."""

    def _require_runnable(self) -> None:
        """For a component's options. Raises `InputError` where this machine could not run the component."""

    def _arguments(self, context: Context) -> dict[str, Any]:
        """For a component's options: the keyword arguments of its code."""
        return dict(self)

    def miniature(self) -> dict[str, Any]:
        """Other values for this section's own keys, which make `tp rehearse` small and quick."""
        return {}


def setting(default: Any, description: str, *, also: Iterable[str] = (), often: bool = False, **limits: Any) -> Any:
    """Declares a key. A default of ``...`` makes it required.

    ``also`` lists other names for it, dotted from the config's root. ``often`` puts it on the cheat sheet of a new
    experiment. ``limits`` are pydantic's: ``ge``, ``gt``, ``le``, ``lt``, ``min_length`` and so on.
    """
    return Field(default, description=description, json_schema_extra={"also": [*also], "often": often}, **limits)


def unused_while_off(section: Any) -> Iterable[Finding]:
    """For a section with the key ``enabled``, which is easily forgotten beside the others. A written false is meant."""
    fields = type(section).model_fields
    changed = [key for key in section.model_fields_set if getattr(section, key) != fields[key].default]
    if changed and not section.enabled and "enabled" not in section.model_fields_set:
        yield Finding(min(changed), "does nothing, since enabled is false; set that to true, or remove this", True)
