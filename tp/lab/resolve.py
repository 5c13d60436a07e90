"""An experiment's four layers (recipe template, config.yaml, profile, --set) as one validated config."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Protocol

from tp.config.changes import Change
from tp.config.common import ClusterConfig, PoolUser
from tp.config.keys import aliases, declared, has_key
from tp.config.layers import Layer, canonical, read_chain, read_overrides
from tp.config.node import OVERRIDE, Node, Place, dotted, merge
from tp.config.problems import Problem, refuse
from tp.config.schema import Context, Finding, NotKnownYet, Section
from tp.config.secrets import find_secrets
from tp.config.validation import Validated, placed, run_checks, sections, validate_node
from tp.config.values import typed, with_defaults
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.extend.registry import components, contested
from tp.lab.lab import SNAPSHOT_FILE, Experiment
from tp.lab.lock import LOCK_FILE
from tp.lab.snapshot import Snapshot
from tp.models.revisions import with_revisions

_COUNTS = ("num_nodes", "gpus_per_node")


class ProfileView(Protocol):
    """What the resolver needs of a profile."""

    @property
    def name(self) -> str: ...
    @property
    def nodes(self) -> int: ...
    @property
    def devices_per_node(self) -> int: ...
    @property
    def samplers(self) -> int: ...
    @property
    def device(self) -> str | None: ...
    @property
    def env(self) -> Mapping[str, str]: ...
    @property
    def config(self) -> Any:
        """Its layer, as a `Node` or a dict; or a list of them, lowest first."""


@dataclass(frozen=True)
class _StoredProfile:
    name: str
    nodes: int
    devices_per_node: int
    config: list[dict[str, Any]]
    samplers: int = 0

    @property
    def device(self) -> None:
        return None

    @property
    def env(self) -> Mapping[str, str]:
        return {}  # the job's script has exported it


@dataclass(frozen=True)
class Resolved:
    experiment: Experiment
    profile: ProfileView | None
    overrides: tuple[str, ...]
    context: Context
    origins: Node
    """The merged layers. Each value has its ``place``, and the value that it ``replaced``."""
    warnings: list[str]
    _validated: Validated

    @property
    def recipe(self) -> Recipe:
        return self.experiment.recipe

    @property
    def config(self) -> Any:
        """The schema's instance. On the login node, reading a value that only the node knows raises `NotKnownYet`."""
        return self._validated.config

    @cached_property
    def sections(self) -> dict[str, Section]:
        """All of the config's, by their dotted keys."""
        return {dotted(key): section for key, section in sections(self.config)}

    @property
    def given(self) -> dict[str, Any]:
        """What the layers set, without the schema's defaults."""
        given: dict[str, Any] = self._validated.data
        return given

    @cached_property
    def stored(self) -> dict[str, Any]:
        """Every key's value, defaults included, with references as they were written."""
        stored: dict[str, Any] = with_defaults(self._validated.data, self.recipe.load_schema())
        return stored

    @property
    def project(self) -> str:
        with suppress(NotKnownYet):
            if self.config.project:
                return str(self.config.project)
        return self.experiment.lab.name

    @property
    def env(self) -> dict[str, str]:
        """The config's environment variables, where the profile does not set them."""
        own = {}
        with suppress(NotKnownYet):
            if isinstance(self.config.cluster, ClusterConfig):  # a plugin may have a `cluster` of its own
                own = self.config.cluster.env_vars
        return {**own, **(self.profile.env if self.profile else {})}

    @property
    def inputs(self) -> dict[str, Any]:
        """What `resolve_on_node` needs besides the snapshot, as JSON."""
        inputs: dict[str, Any] = {"overrides": list(self.overrides), "profile": None}
        if profile := self.profile:
            schema = self.recipe.load_schema()
            layers = [typed(canonical(x, schema)[0], schema, fill=False) for x in _profile_layers(profile, schema)]
            stored = _StoredProfile(profile.name, profile.nodes, profile.devices_per_node, layers, profile.samplers)
            inputs["profile"] = {key: value for key, value in vars(stored).items() if value != 0}
        return inputs

    def fetch(self, without: Section | None = None) -> None:
        """Downloads what the job will read, but for what one section would."""
        for section in self.sections.values():
            with suppress(NotKnownYet):
                if section is not without:
                    section.fetch(self.context)

    def judge(self, findings: Iterable[Finding]) -> list[str]:
        """The warnings, with their places. It raises one `InputError` if there is any error."""
        problems = [placed(finding, self.origins) for finding in findings]
        if not all(problem.warning for problem in problems):
            raise refuse(problems)
        return list(dict.fromkeys(map(str, problems)))


def resolve(
    experiment: Experiment,
    profile: ProfileView | None = None,
    overrides: Sequence[str] = (),
    validate: bool = True,
    checks: bool = True,
) -> Resolved:
    """Raises one `InputError` that lists every error.

    Without ``checks`` it looks at keys, types and ranges only. Without ``validate`` it does the same, and an error in
    a file is a mere warning.
    """
    return _resolve(experiment, profile, overrides, strict=validate, checks=validate and checks)


def resolve_on_node(snapshot: Path, inputs: Mapping[str, Any], checks: bool = True) -> Resolved:
    """Resolves a snapshot with `Resolved.inputs`. References take their values here, and are never written down."""
    profile = _StoredProfile(**inputs["profile"]) if inputs["profile"] else None
    return _resolve(Snapshot.read(snapshot).experiment(), profile, inputs["overrides"], checks=checks, on_node=True)


def resolve_as_submitted(snapshot: Path, inputs: Mapping[str, Any]) -> Resolved:
    """As `resolve_on_node`, but references stay as they were written, and nothing is checked."""
    profile = _StoredProfile(**inputs["profile"]) if inputs["profile"] else None
    return resolve(Snapshot.read(snapshot).experiment(), profile, inputs["overrides"], validate=False)


def _read(experiment: Experiment) -> tuple[list[Layer], Context]:
    """The recipe's template and the experiment's files, from the lab or from a snapshot of it."""
    template = read_chain(file) if (file := experiment.recipe.file("template.yaml")) else []
    if not (experiment.lab.root / SNAPSHOT_FILE).exists():
        return template + read_chain(experiment.config_file), Context(experiment.folder, experiment.lab.root)
    snapshot = Snapshot.read(experiment.lab.root)
    return template + read_chain(snapshot.original().config_file, snapshot.copy_of), snapshot.context()


def _older_defaults(experiment: Experiment, node: Node) -> list[Change]:
    """Those of the version that the experiment is locked to, for the keys that this config has and does not set."""
    schema = experiment.recipe.load_schema()
    unset = [one for one in experiment.lock.later_changes(experiment.recipe) if node.get(one.key.key) is None]
    return [change for change in unset if has_key(schema, change.key.key, node.to_data())]


def _with_older_defaults(experiment: Experiment, node: Node) -> Node:
    place = Place(experiment.folder / LOCK_FILE)
    defaults = [Node(change.before, place).under(change.key.key) for change in _older_defaults(experiment, node)]
    return reduce(merge, [*defaults, node])


def kept_defaults(experiment: Experiment) -> list[Change]:
    """Those of the older defaults that are in use: none of the experiment's files sets the key."""
    schema = experiment.recipe.load_schema()
    layers = [canonical(layer.node, schema)[0] for layer in _read(experiment)[0]]
    return _older_defaults(experiment, reduce(merge, layers, Node({}, Place(""))))


def _resolve(
    experiment: Experiment,
    profile: ProfileView | None,
    overrides: Sequence[str],
    strict: bool = True,
    checks: bool = True,
    on_node: bool = False,
) -> Resolved:
    experiment.check_lock()
    recipe = experiment.recipe
    schema = recipe.load_schema()
    files, context = _read(experiment)
    given = [layer.node for layer in files] + (_profile_layers(profile, schema) if profile else [])
    layers, conflicts = zip(*(canonical(layer, schema) for layer in given), strict=True)
    settings, problems = read_overrides(overrides, schema, recipe.flags)
    problems += [problem for found in conflicts for problem in found]
    node = _with_older_defaults(experiment, reduce(merge, (*layers, *settings), Node({}, Place(""))))
    node, overwritten = _with_counts(replace(node, place=files[-1].node.place), profile)
    if profile:
        devices = profile.nodes * profile.devices_per_node
        context = replace(context, devices=devices, devices_per_node=profile.devices_per_node, device=profile.device)

    if secrets := list(find_secrets(node)):
        raise refuse(secrets)
    validated = validate_node(node, schema, {**os.environ, **(profile.env if profile else {})}, on_node)
    problems += overwritten + [_name_flag(problem, recipe) for problem in validated.problems]
    if not strict:
        problems = [p if isinstance(p.place.source, str) else replace(p, warning=True) for p in problems]
    if profile:
        context = replace(context, samplers=_samplers(validated.certain, profile, recipe))
    context = with_revisions(context, validated.certain)
    if checks:
        problems += run_checks(validated.certain, node, context)
    if not all(problem.warning for problem in problems):
        raise refuse(problems)
    problems += [Problem(node.place, (), line, warning=True) for line in contested("recipes", recipe.name)]
    warnings = list(dict.fromkeys(map(str, problems)))
    return Resolved(experiment, profile, tuple(overrides), context, node, warnings, validated)


def _samplers(config: Any, profile: ProfileView, recipe: Recipe) -> int:
    """The rollout pool that the profile names or, failing that, all that the config does not give the trainer."""
    with suppress(NotKnownYet):
        if profile.samplers and not (isinstance(config, PoolUser) and config.takes_pool()):
            raise InputError(f"--profile rollout=: {recipe.name} has no use for a rollout pool; give one profile")
        if not profile.samplers and isinstance(config, PoolUser) and (share := config.trainer_devices()):
            return max(0, profile.nodes * profile.devices_per_node - int(share))
    return profile.samplers


def _profile_layers(profile: ProfileView, schema: type[Section]) -> list[Node]:
    given = profile.config if isinstance(profile.config, list | tuple) else [profile.config]
    layers = [Node.of(layer, Place(f"profile {profile.name}")) for layer in given]
    return [_for_method(layer, schema) for layer in layers if isinstance(layer.value, dict)]


def _for_method(layer: Node, schema: type[Section]) -> Node:
    """A profile serves every method, so keys that only other methods have are left out. A misspelt one stays."""
    for key, _ in list(layer.leaves()):
        for end in range(1, len(key) + 1):
            if key[end - 1] != OVERRIDE and not _knows(schema, dotted(key[:end])):
                name = dotted([part for part in key if part != OVERRIDE])
                if any(_knows(other, name) for other in _schemas()):
                    layer = layer.without(key[:end])
                break
    return layer


def _schemas() -> Iterator[type[Section]]:
    for recipe in components("recipes").values():
        with suppress(InputError):  # a broken plugin is no concern of this experiment
            yield recipe.load_schema()


def _knows(schema: type[Section], name: str) -> bool:
    names = (*declared(schema), *aliases(schema))
    return any(f"{known}.".startswith(f"{name}.") or name.startswith(f"{known}.") for known in names)


def _with_counts(node: Node, profile: ProfileView | None) -> tuple[Node, list[Problem]]:
    """Node and GPU counts come from the profile, whatever the layers say."""
    problems = []
    counts = (profile.nodes, profile.devices_per_node) if profile else (None, None)
    for name, count in zip(_COUNTS, counts, strict=True):
        key = ("cluster", name)
        own = node.get(key)
        if own and own.to_data() is not None:
            fate = f"is overwritten by the profile's {count}" if profile else "will be overwritten by the profile's"
            message = f"{dotted(key)} {fate}; remove it, and give the size as in --profile h200:8"
            problems.append(Problem(own.place, key, message, warning=True))
        if profile and isinstance((node.get(["cluster"]) or node).value, dict):
            node = replace(merge(node, Node(count, Place(f"profile {profile.name}")).under(key)), place=node.place)
        else:
            node = node.without(key)
    return node, problems


def _name_flag(problem: Problem, recipe: Recipe) -> Problem:
    flags = [flag for flag, key in recipe.flags.items() if problem.missing and key == dotted(problem.key)]
    return replace(problem, message=f"{problem.message}, or pass --{flags[0]}") if flags else problem
