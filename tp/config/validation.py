"""Turns merged layers into a schema's instance, and runs the sections' own checks.

Some values are wrong, and on the login node some are not known yet, such as ``${oc.env:LR}``. The instance is then
built without them, so that the checks that don't read them can still run.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from tp.config.incomplete import known_values, set_if_known
from tp.config.keys import annotation_at, item_of, section_of, takes_text, value_at
from tp.config.node import Key, Node, dotted
from tp.config.problems import Problem, explain, show
from tp.config.references import DATA_FOLDERS, Unresolved, Unset, holding_references
from tp.config.schema import Context, Finding, NotKnownYet, Section
from tp.config.values import typed, with_defaults
from tp.errors import InputError


@dataclass(frozen=True)
class Validated:
    data: dict[str, Any]
    """Typed, with references as they were written."""
    config: Section
    """With references followed as far as they can be."""
    certain: Section
    """For checks: without the values that only the node can vouch for."""
    problems: list[Problem]


def validate_node(node: Node, schema: type[Section], environment: Mapping[str, str], on_node: bool) -> Validated:
    data = typed(node, schema)
    followed, unknown, deferred, problems = _follow(data, node, schema, environment, on_node)
    config, errors = explain(schema, followed, node)
    problems += [p for p in errors if not any(p.key[: len(key)] == key for key in deferred)]
    if config is not None and not deferred:
        return Validated(data, config, config, problems)
    unknown |= {problem.key or ("",) for problem in errors}  # the root itself can't be hidden
    planned = _build(schema, followed, unknown) if unknown or config is None else config
    # A check that read the default of a misspelt key would report something that the fix cures.
    doubted = {problem.meant for problem in errors if problem.meant}
    return Validated(data, planned, _build(schema, followed, unknown | deferred | doubted), problems)


def _follow(
    data: dict[str, Any], node: Node, schema: type[Section], environment: Mapping[str, str], on_node: bool
) -> tuple[dict[str, Any], set[Key], set[Key], list[Problem]]:
    """The data with references resolved; the keys that have no value; those not to be checked here; the problems."""
    unknown: set[Key] = set()
    deferred: set[Key] = set()
    problems: list[Problem] = []
    keys = list(holding_references(data))
    if not keys:
        return data, unknown, deferred, problems
    from tp.config.interpolation import References

    visible = environment if on_node else {name: environment[name] for name in DATA_FOLDERS if name in environment}
    references = References(with_defaults(data, schema), visible, complete=on_node)
    followed = deepcopy(data)
    for key in keys:
        place = node.follow(key)[-1].place
        annotation = annotation_at(schema, key, data)
        try:
            value = references.value(key)
        except Unresolved as error:
            unknown.add(key)
            deferred.add(key)
            if on_node or not isinstance(error, Unset):
                problems.append(Problem(place, key, f"{dotted(key)}: {error}"))
            elif error.needed_data:
                problems.append(Problem(place, key, f"{dotted(key)}: {error}", warning=True))
            continue
        literal = isinstance(value, str) and "${" in value
        maybe_path = literal and " " not in value.strip()
        if not on_node and (maybe_path or not takes_text(annotation)):
            deferred.add(key)
            if literal and not takes_text(annotation):
                message = f"{dotted(key)}: {show(value)} names no key or resolver of tp, so the job will fail; fix it"
                problems.append(Problem(place, key, message, warning=True))
        if type(value) in (int, float) or (isinstance(value, str) and not takes_text(annotation)):
            value = typed(Node(str(value), place, bare=True), annotation)
        value_at(followed, key[:-1])[key[-1]] = value
    return followed, unknown, deferred, problems


def _build(annotation: Any, data: Any, hidden: set[Key]) -> Any:
    """An instance that lacks the hidden keys. Whatever has none of them in it is validated as usual."""
    if () in hidden:
        raise NotKnownYet
    if not hidden:
        try:
            return _adapter(annotation).validate_python(data)
        except ValidationError:
            raise NotKnownYet from None

    def below(part: str | int) -> set[Key]:
        return {key[1:] for key in hidden if key[:1] == (part,)}

    if isinstance(data, list):
        return [_build(item_of(annotation, index), item, below(index)) for index, item in enumerate(data)]
    if not isinstance(data, dict) or (section := section_of(annotation, data)) is None:
        raise NotKnownYet
    instance = section.model_construct()
    for name, field in section.model_fields.items():
        if name in data or below(name):
            set_if_known(instance, name, partial(_build, field.annotation, data.get(name, {}), below(name)))
    if instance.model_extra is not None:  # the keys that a component hands on are known all together or not at all
        extra = {name: data[name] for name in data if name not in section.model_fields}
        instance.__pydantic_extra__ = None if any(map(below, extra)) else extra
    instance.model_post_init(None)  # where a section derives some values from others
    return instance


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def sections(value: Any, key: Key = ()) -> Iterator[tuple[Key, Section]]:
    """Every section in a config, outermost first."""
    if isinstance(value, Section):
        yield key, value
    if isinstance(value, BaseModel | dict | list | tuple):
        members = known_values(value) if isinstance(value, BaseModel) else value
        pairs = members.items() if isinstance(members, dict) else enumerate(members)
        for part, member in pairs:
            yield from sections(member, (*key, part))


def placed(finding: Finding, node: Node, prefix: Key = ()) -> Problem:
    """With the file and line of its key, which is relative to ``prefix``."""
    key = (*prefix, *filter(None, finding.key.split(".")))
    message = f"{dotted(key)}: {finding.message}" if key else finding.message
    return Problem(node.place_of(key), key, message, finding.warning)


def run_checks(config: Section, node: Node, context: Context) -> Iterator[Problem]:
    for prefix, section in sections(config):
        try:
            for finding in section.check(context):
                yield placed(finding, node, prefix)
        except NotKnownYet:
            continue
        except (InputError, OSError) as error:
            message = f"{dotted(prefix)}: {error}" if prefix else str(error)
            yield Problem(node.place_of(prefix), prefix, message)
