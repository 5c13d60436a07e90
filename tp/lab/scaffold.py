"""Makes labs and experiments. Nothing that exists is ever overwritten."""

import os
import re
import shutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from tp.config.node import Place, printable
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.lab.cheat_sheet import cheat_sheet
from tp.lab.lab import Experiment, Lab
from tp.lab.lock import LOCK_FILE, Lock

_FOLDERS = ("experiments", "profiles", "common/rewards", "common/environments")
_IGNORED = "/runs/\n__pycache__/\n.env\n"
_NAME = re.compile(r"\w[\w.+-]{0,99}")


def init_lab(root: Path) -> list[Path]:
    """Adds what a lab has and this folder lacks, and returns it."""
    wanted = {root / path: content for path, content in _shipped_configs().items()}
    wanted[root / ".gitignore"] = _IGNORED.encode()
    # git keeps no empty folder, and a clone must still be a lab.
    wanted |= {root / folder / ".gitkeep": b"" for folder in _FOLDERS if not (root / folder).is_dir()}
    added = [path for path in wanted if not os.path.lexists(path)]
    for folder in {parent for path in added for parent in path.parents}:
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(
                f"{Place(folder)} is a file, where the lab needs a folder; move it, or choose another place"
            )
    for path in added:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wanted[path])
    return added


def _shipped_configs() -> dict[str, bytes]:
    """By their paths in a lab."""
    shipped = Path(str(files("tp.recipes"))) / "configs"
    return {f"configs/{file.relative_to(shipped)}": file.read_bytes() for file in shipped.rglob("*.yaml")}


def new_experiment(
    lab: Lab, name: str, recipe: Recipe, lock: Lock, written: Mapping[str, str] | None = None
) -> Experiment:
    """``written`` has files that take the place of the recipe's own."""
    texts = {"config.yaml": _text(recipe, "config.yaml"), "README.md": _text(recipe, "README.md"), **(written or {})}
    texts = {file: _text(recipe, file) for file in recipe.files} | texts
    texts["README.md"] = _readme(name, recipe, texts["README.md"])
    texts[LOCK_FILE] = lock.text()
    experiment = _create(lab, name, {file: text.encode() for file, text in texts.items()})
    for path, content in _shipped_configs().items():  # the lab may be older than the method
        if f"../../{path}" in texts["config.yaml"] and not os.path.lexists(lab.root / path):
            (lab.root / path).parent.mkdir(parents=True, exist_ok=True)
            (lab.root / path).write_bytes(content)
    experiment.config_file.write_text(f"{cheat_sheet(experiment)}\n{texts['config.yaml']}", encoding="utf-8")
    return experiment


def fork_experiment(source: Experiment, name: str, lock: Lock) -> Experiment:
    """Config and lock, with the files beside them that the config may name. The README starts afresh."""
    from tp.lab.selection import select

    beside, _ = select(source.lab.root, [source.folder], never=[source.lab.runs])
    contents: dict[str, bytes | Path] = {str(file.relative_to(source.folder)): file for file in beside}
    if source.config_file.is_file():
        contents["config.yaml"] = source.config_file
    if lock != source.lock or LOCK_FILE not in contents:
        contents[LOCK_FILE] = lock.text().encode()
    notes = f"Forked from {source.name}.\n\n{_text(source.recipe, 'README.md')}"
    return _create(source.lab, name, contents | {"README.md": _readme(name, source.recipe, notes).encode()})


def copied_experiment(
    lab: Lab, name: str, recipe: Recipe, beside: Mapping[str, Path], config: str, notes: str
) -> Experiment:
    """``beside`` has its other files, the lock among them."""
    written = {"config.yaml": config, "README.md": _readme(name, recipe, notes)}
    return _create(lab, name, {**beside, **{file: text.encode() for file, text in written.items()}})


def add_missing(lab: Lab, files: Mapping[Path, Path]) -> None:
    """By their paths in the lab."""
    for path, source in files.items():
        if not os.path.lexists(lab.root / path):
            (lab.root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, lab.root / path)


def _text(recipe: Recipe, name: str) -> str:
    return file.read_text(encoding="utf-8") if (file := recipe.file(name)) else ""


def _readme(name: str, recipe: Recipe, notes: str) -> str:
    return (
        f"# {name}\n\nMethod `{recipe.name}`, on {recipe.runs_on}. Write here what you expect, and what you found.\n\n"
        f"    tp validate {name}\n    tp submit {name} --profile h200:8\n\n{notes}"
    )


def _create(lab: Lab, name: str, contents: Mapping[str, bytes | Path]) -> Experiment:
    if not _NAME.fullmatch(name) or len(name.encode()) > 150:
        raise InputError(f"'{printable(name)}' can't name an experiment; use up to 100 letters, digits and . _ + -")
    experiment = Experiment(lab, name)
    try:
        experiment.folder.mkdir()
    except FileExistsError:
        raise InputError(f"{Place(experiment.folder)} already exists; choose another name") from None
    try:
        for relative, content in contents.items():
            (path := experiment.folder / relative).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copy(content, path)
            else:
                path.write_bytes(content)
    except BaseException:
        shutil.rmtree(experiment.folder)  # half an experiment would hold the name
        raise
    return experiment
