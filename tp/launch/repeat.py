"""`tp new --from-run`: an experiment that repeats a run, made from the run's folder alone."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

from tp.cluster.profiles import find_profile
from tp.config.keys import value_at
from tp.config.schema import READER, NotKnownYet
from tp.config.writer import inline, to_yaml
from tp.data.hosted import commit_key
from tp.data.source_config import SourceConfig
from tp.errors import InputError
from tp.extend import registry
from tp.extend.naming import is_local
from tp.lab import scaffold
from tp.lab.lab import SNAPSHOT_FILE, Experiment, Lab
from tp.lab.resolve import Resolved, resolve, resolve_as_submitted
from tp.lab.snapshot import Snapshot, first_few
from tp.lab.snapshot_files import ARCHIVE, at_hand, edits_since
from tp.models.revisions import NamesModel, model_key
from tp.node.inputs import inputs_of, loose_code, pins_of
from tp.node.provenance import installed_versions
from tp.runs.compare import comparable, flatten
from tp.runs.init_from import initial_weights
from tp.runs.pins import INITIAL_WEIGHTS, Pins
from tp.runs.run import Run
from tp.runs.versions import Versions

_NOT_NEEDED = (SNAPSHOT_FILE, "plugins")
_COUNTS = ("num_nodes", "gpus_per_node")


@dataclass(frozen=True)
class Repeat:
    experiment: Experiment
    command: str
    """Submits it as the run was submitted."""
    changes: list[str]
    """All that could make it differ from the run."""


def repeat(lab: Lab, name: str, run: Run) -> Repeat:
    with at_hand(run.home / "snapshot", run.dir / ARCHIVE) as root:
        return _repeat(lab, name, run, _snapshot(run, root))


def _repeat(lab: Lab, name: str, run: Run, snapshot: Snapshot) -> Repeat:
    with registry.pins_undone():
        old = resolve_as_submitted(snapshot.root, run.launch.inputs)
        files = _Files(snapshot, old.experiment.folder, lab)
        settings = _with_commits(files.repointed(old), old)
        for count in _COUNTS:
            settings.get("cluster", {}).pop(count, None)
        command = _command(name, run)
        config = f"# The settings of the run {run.id}, with those of its profile and its -s.\n{to_yaml(settings)}"
        notes = f"Repeats the run {run.id}:\n\n    {command}\n"
        experiment = scaffold.copied_experiment(lab, name, old.recipe, files.of_experiment(), config, notes)
    scaffold.add_missing(lab, files.of_lab())
    changes = [*_edits(snapshot), *_history(run, snapshot), *_software(run)]
    changes += _against_the_run(experiment, run, settings)
    return Repeat(experiment, command, changes)


def _snapshot(run: Run, root: Path) -> Snapshot:
    if run.record.entry:
        raise InputError(f"{run.id} is an export, an evaluation or a check, and has no experiment; name a training run")
    if not (root / SNAPSHOT_FILE).exists():
        whose = f"its sweep's folder, {run.home}" if run.record.sweep else "the whole folder"
        raise InputError(f"{run.id} lacks its snapshot, {root}; copy {whose}")
    return Snapshot.read(root)


class _Files:
    """Where the snapshot's files go. Those of the old lab's root go into the experiment, where paths start first."""

    def __init__(self, snapshot: Snapshot, folder: Path, lab: Lab) -> None:
        self._root = snapshot.root
        self._folder = folder
        files = [file for file in sorted(self._root.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
        self._files = {file.relative_to(self._root): file for file in files}
        self._common = {path: file for path, file in self._files.items() if path.parts[0] == "common"}
        ours = {lab.root / path: file for path, file in self._common.items() if (lab.root / path).exists()}
        if not all(own.is_file() and own.read_bytes() == file.read_bytes() for own, file in ours.items()):
            self._common = {}  # the lab has other code under those names, so the experiment gets a common/ of its own

    def of_lab(self) -> dict[Path, Path]:
        return self._common

    def of_experiment(self) -> dict[str, Path]:
        layers = [path for path in self._files if path.parts[0] == "configs" and path.suffix in (".yaml", ".yml")]
        skipped = {*self._common, *layers}
        files = [file for path, file in self._files.items() if path not in skipped and path.parts[0] not in _NOT_NEEDED]
        own_last = sorted(files, key=lambda file: file.is_relative_to(self._folder))
        return {self._place(file): file for file in own_last if file.name not in (".gitignore", ".gitkeep")}

    def repointed(self, old: Resolved) -> dict[str, Any]:
        """The settings, with each path leading to where its files will be."""
        paths = {name for one in inputs_of(old).values() for name in one.names}

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(visit, value))
            if not isinstance(value, str) or not (value in paths or is_local(value)):
                return value
            path, colon, wanted = value.rpartition(":") if ".py:" in value else (value, "", "")
            found = Path(os.path.normpath(old.context.locate(path)))
            if not (found.exists() or glob(str(found), recursive=True)):
                return value
            return (self._place(found) if found.is_relative_to(self._root) else str(found)) + colon + wanted

        settings: dict[str, Any] = visit(old.given)
        return settings

    def _place(self, file: Path) -> str:
        return str(file.relative_to(self._folder if file.is_relative_to(self._folder) else self._root))


def _with_commits(settings: dict[str, Any], old: Resolved) -> dict[str, Any]:
    """A branch on Hugging Face may have moved since."""
    commits = dict(old.context._commits)
    for key, section in old.sections.items():
        with suppress(NotKnownYet):
            if isinstance(section, NamesModel) and section.model_name:
                field, commit = "model_revision", commits.get(model_key(section.model_name, old.context))
            elif isinstance(section, SourceConfig) and section.dataset_name:
                field, commit = "revision", commits.get(commit_key(section))
            else:
                continue
            if commit and isinstance(own := value_at(settings, key.split(".")), dict):
                own[field] = commit
    return settings


def _command(name: str, run: Run) -> str:
    words = ["tp", "submit", name, "--profile", run.launch.profile]
    if run.record.init_from:
        words += ["--init-from", f"{run.dir}@init"]
    return shlex.join(words)


def _edits(snapshot: Snapshot) -> Iterator[str]:
    if not snapshot.digests:
        yield "the run has no digests of its snapshot, so an edit to that would not show"
        return
    edits = edits_since(snapshot.root, snapshot.digests)
    if edits.changed:
        yield f"changed in the snapshot after the submission: {first_few(edits.changed)}"
    if edits.missing:
        yield f"missing from the snapshot: {first_few(edits.missing)}"
    if edits.added:
        yield f"added to the snapshot after the submission: {first_few(edits.added)}"


def _history(run: Run, snapshot: Snapshot) -> Iterator[str]:
    """What one submission cannot repeat."""
    if later := run.launch.overrides_since(run.record.launches[0]):
        yield f"the run was resumed with {' '.join(later)}, which here holds from the first step"
    if len(profiles := dict.fromkeys(launch.profile for launch in run.record.launches)) > 1:
        yield f"the run went from {' to '.join(profiles)}, and other devices round differently"
    for change in Pins.of(run.dir).accepted:
        yield f"{change.what} changed during the run, after step {change.step}"
    if (weights := initial_weights(run)) and not weights.exists():
        yield f"the weights that the run began from are not at hand; copy them to {weights}"
    if snapshot.reader < READER:
        yield "an older tp read the run's rows, and may have read some otherwise"
    if snapshot.left_out:
        yield from snapshot.notices


def _software(run: Run) -> Iterator[str]:
    before = Versions.latest(run)
    if before is None:
        yield "the run has no record of its software"
        return
    now = installed_versions(*before.engines).by_name()
    for package, version in before.by_name().items():
        if now.get(package) != version:
            yield f"{package} was {version}, and is {now.get(package, 'not installed')} here"


def _against_the_run(experiment: Experiment, run: Run, written: dict[str, Any]) -> Iterator[str]:
    try:
        new = resolve(experiment, validate=False)
    except InputError as error:
        yield from str(error).splitlines()
        return
    try:
        resolve(experiment, find_profile(run.launch.profile, experiment.lab.root))
    except InputError as error:
        yield from str(error).splitlines()
    was, given = flatten(run.config().values), flatten(written)
    for key, value in flatten(new.stored).items():
        if isinstance(value, str) and "${oc.env:" in value:
            yield f"{key} is {value}, whose value in the run was not recorded"
        is_default = key not in given and key.removeprefix("cluster.") not in _COUNTS
        if is_default and key in was and comparable(was[key]) != comparable(value):
            yield f"the default of {key} was {inline(was[key])}, and is {inline(value)}"
    pins, now = Pins.of(run.dir), pins_of(new)
    yield from pins.changes_in_words(now)
    for what, pin in pins.inputs.items():
        if what not in now and what != INITIAL_WEIGHTS:
            yield f"{what} ({pin.source}) is not at hand here, so it was not compared"
    for path, file in loose_code(new).items():
        if not any(what.endswith(f" {file.name}") for what in pins.inputs):
            yield f"{path} is not in the run's folder, and the run has no record of its code"
    if not pins.inputs:
        yield "the run has no record of its model and data, so they were not compared"
