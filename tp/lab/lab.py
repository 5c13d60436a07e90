"""Finds the lab and its experiments."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tp.config.layers import read_chain
from tp.config.node import Place, printable
from tp.config.reader import read_text
from tp.errors import InputError, suggest
from tp.extend.recipe import Recipe
from tp.extend.registry import components, find_recipe
from tp.lab.lock import LOCK_FILE, Lock
from tp.lab.plugins import PluginLock

SNAPSHOT_FILE = "snapshot.json"


@dataclass(frozen=True)
class Lab:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> Lab:
        """The nearest folder, from here upwards, that has experiments/ and configs/ and is not a snapshot."""
        here = Path(os.path.abspath(start or Path.cwd()))
        for folder in (here, *here.parents):
            is_lab = os.path.isdir(folder / "experiments") and os.path.isdir(folder / "configs")
            if is_lab and not (folder / SNAPSHOT_FILE).exists():
                return cls(folder)
        raise InputError(f"{printable(str(here))} is not in a lab; go into one, or make one with `tp init`")

    @classmethod
    def around(cls) -> Lab:
        """`tp.train` needs no lab. Outside of one, the working directory holds the runs and the profiles."""
        try:
            return cls.find()
        except InputError:
            return cls(Path.cwd())

    @classmethod
    def of_runs(cls, *named: str) -> Lab:
        """For the commands that need runs and no experiment. One that has ``named`` a folder needs no lab."""
        lab = cls.around()
        names_folder = any(os.path.isdir(os.path.expanduser(name)) for name in named)
        return lab if names_folder or any(lab.runs.glob("*/run.json")) else cls.find()

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def runs(self) -> Path:
        """A relative TP_RUNS_DIR starts at the lab's root, so that it means the same from every folder."""
        return self.root / os.path.expanduser(os.environ.get("TP_RUNS_DIR") or "runs")

    def experiments(self) -> list[Experiment]:
        return [Experiment(self, file.parent.name) for file in sorted(self.root.glob("experiments/*/config.yaml"))]

    def experiment(self, name: str) -> Experiment:
        """By name, or by the path of its folder or its config.yaml."""
        path = Path(os.path.abspath(name))
        folder = path.parent if path.name == "config.yaml" else path
        if name and os.path.realpath(folder.parent) == os.path.realpath(self.root / "experiments"):
            name = folder.name
        name = name.removeprefix("experiments/").rstrip("/")
        experiment = Experiment(self, name)
        if "/" not in name and name not in ("", ".", "..") and os.path.isdir(experiment.folder):
            return experiment
        known = [other.name for other in self.experiments()]
        hint = suggest(name, known) if known else "make one with `tp new NAME --method grpo`"
        raise InputError(printable(f"no experiment {name} in {self.root}; {hint}"))


@dataclass(frozen=True)
class Experiment:
    lab: Lab
    name: str

    @property
    def folder(self) -> Path:
        return self.lab.root / "experiments" / self.name

    @property
    def config_file(self) -> Path:
        return self.folder / "config.yaml"

    @cached_property
    def lock(self) -> Lock:
        """A folder that was made by hand has no lock file; the method is then the one whose section it has."""
        fix = f"tp lock {shlex.quote(self.name)} --method ID"
        if (self.folder / LOCK_FILE).exists():
            return Lock.read(self.folder / LOCK_FILE, fix)
        sections = {f"tp/{name}" for layer in read_chain(self.config_file) for name in layer.node.value}
        if len(methods := sections & components("recipes").keys()) != 1:
            raise InputError(f"{Place(self.folder)}: no {LOCK_FILE} says which method this is; run `{fix}`")
        return Lock.of(find_recipe(methods.pop()))

    @cached_property
    def recipe(self) -> Recipe:
        name = self.lock.recipe
        try:
            return find_recipe(name)
        except InputError as error:
            fix = f"Install its plugin, or run `tp lock {shlex.quote(self.name)} --method ID`"
            raise InputError(f"{Place(self.folder / LOCK_FILE)}: {printable(str(error))} ({fix})") from None

    @cached_property
    def plugins(self) -> PluginLock:
        """Checked against what is installed, once. A snapshot brings the code itself."""
        lock = PluginLock(self.folder)
        if not (self.lab.root / SNAPSHOT_FILE).exists():
            lock.check()
        return lock

    def check_lock(self) -> None:
        self.plugins.read()
        if conflict := self.lock.conflict(self.recipe):
            fix = f"review the config, then run `tp lock {shlex.quote(self.name)}`"
            raise InputError(f"{Place(self.folder / LOCK_FILE)}: {conflict}; {fix}")

    @property
    def default_profile(self) -> str | None:
        """What the legacy file ``cluster`` names."""
        file = self.folder / "cluster"
        if not file.is_file():
            return None
        names = [name for line in read_text(file).splitlines() if (name := line.partition("#")[0].strip())]
        if len(names) > 1:
            raise InputError(f"{Place(file)}: holds several lines; keep one that names a profile, such as h200:8")
        return names[0] if names else None
