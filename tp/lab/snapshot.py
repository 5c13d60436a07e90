"""The copy of an experiment that a job runs from, so that editing the lab changes nothing in the queue."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tp.config.layers import read_chain
from tp.config.node import Place, printable
from tp.config.schema import READER, Context
from tp.errors import InputError
from tp.lab.lab import SNAPSHOT_FILE, Experiment, Lab
from tp.lab.lock import LOCK_FILE
from tp.lab.plugins import use_locked_plugins
from tp.runs.files import replace as replace_text

_FORMAT = 1
_LARGE = 2**30
_SMALL = 32 << 20


@dataclass(frozen=True)
class Snapshot:
    root: Path
    lab: Path
    """The lab that it was taken of."""
    name: str
    commit: str | None = None
    dirty: bool = False
    """Whether what was copied differed from that commit."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Paths in the lab, each with the reason."""
    size: int = 0
    reader: int = READER
    commits: dict[str, str] = field(default_factory=dict)
    """Of the models and data sets on Hugging Face, by ``NAME@REVISION``."""
    named: list[str] = field(default_factory=list)
    """The absolute paths in the config, all of whose files were copied."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of each file at submission. An older tp took none."""

    @classmethod
    def read(cls, root: Path) -> Snapshot:
        try:
            record = json.loads((root / SNAPSHOT_FILE).read_text())
        except ValueError:
            raise InputError(f"{Place(root / SNAPSHOT_FILE)} is damaged; restore it from a backup") from None
        if record.pop("format") != _FORMAT:
            raise InputError(f"{Place(root / SNAPSHOT_FILE)}: written by a newer tp; upgrade tp")
        return cls(root, Path(record.pop("lab")), **{"reader": 1} | record)

    def write(self) -> None:
        record = {"format": _FORMAT, **vars(self), "lab": str(self.lab)}
        del record["root"]
        replace_text(self.root / SNAPSHOT_FILE, json.dumps(record, indent=2) + "\n")

    def experiment(self) -> Experiment:
        """From here on this process takes the snapshot's plugins, whatever has been installed or removed since."""
        use_locked_plugins(self.root)
        return Experiment(Lab(self.root), self.name)

    def original(self) -> Experiment:
        return Experiment(Lab(self.lab), self.name)

    def context(self) -> Context:
        """Paths start in the snapshot and, for what it left out, in the lab."""
        now = Experiment(Lab(self._lab_now()), self.name)
        moves = [(path, str(self.copy_of(Path(path)))) for path in self.named]
        if not self.lab.is_dir():
            moves.append((str(self.lab), str(now.lab.root)))
        return Context(
            Experiment(Lab(self.root), self.name).folder,
            self.root,
            elsewhere=tuple(dict.fromkeys((now.folder, now.lab.root, self.original().folder, self.lab))),
            _reader=self.reader,
            _commits=tuple(self.commits.items()),
            _moves=tuple(moves),
        )

    def _lab_now(self) -> Path:
        """A lab that was moved lies around its runs or, where they are kept apart, around the working directory."""
        with suppress(InputError):
            around = Lab.find(self.root)
            if Experiment(around, self.name).folder.is_dir() and self.root.is_relative_to(around.root / "runs"):
                return around.root  # also where it is a copy, and the original is still there
        for start in () if self.lab.is_dir() else (self.root, None):
            with suppress(InputError):
                return Lab.find(start).root
        return self.lab

    def with_files(self, named: Mapping[str, list[Path]]) -> Snapshot:
        """Also copies what these paths of the config lead to, where that is small and lies in the lab.

        It takes all of a path's files or none, since a part of a folder would be read as the whole.
        """
        from tp.lab.selection import is_secret

        whole = list(self.named)
        left_out = dict(self.left_out)
        size = self.size
        for path, found in named.items():
            files = [Path(os.path.abspath(file)) for file in found]
            # After a link, .. leads elsewhere than its name says.
            is_as_named = all(file.exists() and file.samefile(real) for file, real in zip(files, found, strict=True))
            if not (is_as_named and all(file.is_relative_to(self.lab) for file in files)):
                continue
            absent = [file for file in files if not self.copy_of(file).exists()]
            more = sum(file.stat().st_size for file in absent)
            if more > _SMALL or any(map(is_secret, absent)):
                continue
            for file in absent:
                _copy(file, self.copy_of(file))
                left_out.pop(str(file.relative_to(self.lab)), None)
            size += more
            if (typed := Path(path).expanduser()).is_relative_to(self.lab) and ".." not in typed.parts:
                whole.append(str(typed))
        return replace(self, named=whole, left_out=left_out, size=size)

    def copy_of(self, file: Path) -> Path:
        if file.is_relative_to(self.lab):
            return self.root / file.relative_to(self.lab)
        return self.root / "outside" / file.relative_to(file.anchor)

    @property
    def notices(self) -> list[str]:
        """What the user should be told."""
        lines = []
        for reason in dict.fromkeys(self.left_out.values()):
            paths = [path for path, why in self.left_out.items() if why == reason]
            lines.append(printable(f"left out of the snapshot ({reason}): {first_few(paths)}"))
        if self.size > _LARGE:
            lines.append(f"the snapshot takes {self.size / 2**30:.1f} GiB; data named in .gitignore is read in place")
        return lines


def first_few(paths: list[str]) -> str:
    more = f" and {len(paths) - 10} more" if len(paths) > 10 else ""
    return ", ".join(paths[:10]) + more


def take(experiment: Experiment, destination: Path) -> Snapshot:
    """Copies the experiment, configs/, common/, the locked plugins, and every file that ``defaults`` lead to."""
    from tp.lab.selection import holds_secret, select  # pathspec is slow to import, and validation has no use for it

    lab = experiment.lab
    if (lab.root / SNAPSHOT_FILE).exists():  # a `draft`
        return Snapshot.read(shutil.copytree(lab.root, destination))
    needed = [layer.path for layer in read_chain(experiment.config_file)]
    for file in needed:
        if line := holds_secret(file):
            raise InputError(
                f"{Place(file, line)}: looks like a secret; write ${{oc.env:NAME}} and export NAME instead"
            )
    folders = [experiment.folder, lab.root / "configs", lab.root / "common"]
    files, left_out = select(lab.root, folders, never=[lab.runs, destination])
    for file in needed:
        left_out.pop(os.path.relpath(file, lab.root), None)
    files = list(dict.fromkeys(files + needed))
    size = sum(file.stat().st_size for file in files)
    snapshot = Snapshot(destination, lab.root, experiment.name, *_commit(lab.root, folders), left_out, size)
    for file in files:
        _copy(file, snapshot.copy_of(file))
    snapshot.copy_of(experiment.folder / LOCK_FILE).write_text(experiment.lock.text())
    experiment.plugins.copy(destination)
    snapshot.write()
    return snapshot


def draft(lab: Lab, destination: Path, name: str) -> Snapshot:
    """For an experiment that is in no lab, and that the caller writes into it. Its paths start here."""
    from tp.lab.selection import select

    # Outside a lab, a folder of that name could be anything.
    common = [lab.root / "common"] if (lab.root / "experiments").is_dir() else []
    files, left_out = select(lab.root, common, never=[lab.runs, destination])
    (destination / "experiments").mkdir(parents=True)
    for file in files:
        _copy(file, destination / file.relative_to(lab.root))
    size = sum(file.stat().st_size for file in files)
    snapshot = Snapshot(destination, Path.cwd(), name, *_commit(lab.root, common), left_out, size)
    snapshot.write()
    return snapshot


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, copy)
    copy.chmod(file.stat().st_mode & 0o777 | 0o600)


def _commit(root: Path, folders: list[Path]) -> tuple[str | None, bool]:
    def git(*arguments: str | Path) -> str:
        command = ["git", "--no-optional-locks", "-C", root, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.decode(errors="replace")

    try:
        commit = git("rev-parse", "--verify", "HEAD").strip()
        inside = [folder.resolve() for folder in folders if folder.resolve().is_relative_to(root.resolve())]
        return commit, bool(git("status", "--porcelain", "--", *inside))
    except (OSError, subprocess.SubprocessError):
        return None, False
