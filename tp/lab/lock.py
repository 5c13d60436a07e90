"""recipe.lock.json: the method that an experiment was written for."""

import json
import sys
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tp.config.changes import Change, changes
from tp.config.node import Place, printable
from tp.config.reader import read_text
from tp.errors import InputError, JobError
from tp.extend.recipe import Recipe

LOCK_FILE = "recipe.lock.json"
_FORMAT = 1


@dataclass(frozen=True)
class Lock:
    recipe: str
    version: str
    framework_version: str | None
    builds_on: dict[str, str] = field(default_factory=dict)
    """The version of each other method from which this one's schema has a default that has changed."""

    @classmethod
    def of(cls, recipe: Recipe, framework_version: str | None = None) -> "Lock":
        known = recipe.framework_versions
        if framework_version is not None and framework_version not in known:
            hint = f"choose from {', '.join(known)}" if known else "leave it out"
            raise InputError(f"{recipe.name} has no framework version {printable(framework_version)}; {hint}")
        others = {one.recipe: one.version for one in changes(recipe.load_schema()) if one.recipe != recipe.name}
        return cls(recipe.name, recipe.version, framework_version or next(iter(known), None), others)

    @classmethod
    def read(cls, path: Path, fix: str) -> "Lock":
        try:
            given = json.loads(read_text(path))
            if given.get("format", _FORMAT) != _FORMAT:
                raise InputError(f"{Place(path)}: written by a newer tp; upgrade tp, or run `{fix}`")
            if not isinstance(given["recipe"], str):
                raise TypeError
            others = {name: str(version) for name, version in given.get("builds_on", {}).items()}
            return cls(given["recipe"], str(given["version"]), given.get("framework_version"), others)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{Place(path)}: this lock is damaged; run `{fix}` to write it again") from None

    def on(self, recipe: Recipe, framework_version: str) -> "Lock":
        return replace(self, framework_version=Lock.of(recipe, framework_version).framework_version)

    def text(self) -> str:
        record = {"format": _FORMAT, **asdict(self)}
        if not self.builds_on:
            del record["builds_on"]
        return json.dumps(record, indent=2) + "\n"

    def later_changes(self, recipe: Recipe) -> list[Change]:
        """The defaults that have changed since this lock was written."""
        versions = self.builds_on | {recipe.name: self.version}
        return [one for one in changes(recipe.load_schema()) if one.is_after(versions.get(one.recipe, "1.0"))]

    def check_framework(self, recipe: Recipe) -> None:
        """On the node, whose Python may be another than the login node's."""
        if not (recipe.framework and self.framework_version):
            return
        try:
            found = version(recipe.framework).partition("+")[0]
        except PackageNotFoundError:
            found = None
        if found != self.framework_version:
            wanted = f"{recipe.framework}=={self.framework_version}"
            has = f"{recipe.framework} {found}" if found else f"no {recipe.framework}"
            raise JobError(
                f"the experiment is locked to {wanted}, but {sys.executable} has {has}; "
                f"run `pip install {wanted}` there, or name another python in the profile"
            )

    def conflict(self, recipe: Recipe) -> str | None:
        """Why the installed recipe is not the one that was pinned."""
        if self.version.partition(".")[0] != recipe.version.partition(".")[0]:
            return f"locked to {recipe.name} {printable(self.version)}, which {recipe.version} is incompatible with"
        if self.framework_version is not None and self.framework_version not in recipe.framework_versions:
            pinned = printable(str(self.framework_version))
            return f"locked to framework version {pinned}, which {recipe.name} {recipe.version} does not run on"
        return None
