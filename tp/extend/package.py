"""A plugin's code as files: what a lock's digest covers, and what a snapshot holds."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from tp.extend.registry import Plugin


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    entry_points: str
    files: dict[str, Path]
    """By their place under site-packages."""

    @classmethod
    def of(cls, plugin: Plugin) -> "Package":
        entries = "".join(sorted(f"{entry.name} = {entry.value}\n" for entry in plugin.entries))
        files = {name: file for name, file in _files(plugin) if "__pycache__" not in name.split("/") and file.is_file()}
        return cls(plugin.name, plugin.distribution.version, f"[tp]\n{entries}", dict(sorted(files.items())))

    def digest(self) -> str:
        """The same wherever the code is installed."""
        digest = sha256(self.entry_points.encode())
        for name, file in self.files.items():
            digest.update(os.fsencode(name) + b"\0" + sha256(file.read_bytes()).digest())
        return f"sha256:{digest.hexdigest()}"

    def copy(self, folder: Path) -> "Package":
        """Makes the folder one that has this distribution installed. Its record of origin, a URL, stays behind."""
        info = folder / f"{self.name.replace('-', '_')}-{self.version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n")
        (info / "entry_points.txt").write_text(self.entry_points)
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file.read_bytes())
            (folder / name).chmod(file.stat().st_mode & 0o777 | 0o600)
        return Package(self.name, self.version, self.entry_points, {name: folder / name for name in self.files})


def _files(plugin: Plugin) -> Iterator[tuple[str, Path]]:
    distribution = plugin.distribution
    tops = {entry.module.partition(".")[0] for entry in plugin.entries}
    recorded = (distribution.files or []) if distribution.read_text("RECORD") else []
    if tops <= {path.parts[0].partition(".")[0] for path in recorded}:
        for path in recorded:
            if path.parts[0] != ".." and not path.parts[0].endswith(".dist-info"):
                yield path.as_posix(), Path(path.locate())
        return
    # An editable installation records only a pointer, so its code is wherever Python finds it.
    for top in tops | set((distribution.read_text("top_level.txt") or "").split()):
        spec = find_spec(top)
        if spec is None:
            continue
        if spec.submodule_search_locations is None and spec.origin:
            yield Path(spec.origin).name, Path(spec.origin)
        for folder in map(Path, spec.submodule_search_locations or ()):
            for file in folder.rglob("*"):
                inner = file.relative_to(folder)
                if not any(part.startswith(".") for part in inner.parts):  # .git, .env, an editor's swap file
                    yield f"{top}/{inner.as_posix()}", file
