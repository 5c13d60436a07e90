"""Reads a NeMo-RL config, and says what became of every key in it."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, get_origin

from pydantic import TypeAdapter, ValidationError

from tp.config import vllm_kwargs
from tp.config.interpolation import References
from tp.config.keys import Declared, aliases, choices, declared, value_at
from tp.config.layers import read_chain
from tp.config.node import Node, Place, dotted, merge, printable
from tp.config.problems import show
from tp.config.references import Unresolved, Unset
from tp.config.secrets import is_secret
from tp.config.values import typed
from tp.config.writer import to_yaml
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.extend.registry import components
from tp.lab import catalogue
from tp.lab.nemo.draft import Draft, is_number
from tp.lab.nemo.sources import translate_data
from tp.lab.nemo.training import translate_training
from tp.lab.nemo.verdicts import verdict

_ALIAS = "nemo-rl/"
_DEVIATION = (
    "tp divides advantages by the deviation of the whole group. NeMo-RL's leave-one-out baseline leaves the sample "
    "out of that too."
)


@dataclass(frozen=True)
class Translation:
    recipe: Recipe
    config: dict[str, Any]
    draft: Draft
    notes: list[str]

    def report(self) -> list[str]:
        """What matters comes last, where a terminal shows it."""
        dropped = self.draft.dropped
        lines = [f"  {old} -> {new}" for old, new in self.draft.moved.items()]
        lines = ["Kept in another form:", *lines] if lines else []
        for reason in dict.fromkeys(one.reason for one in dropped if not one.changes_result):
            keys = [f"  {one.key}" for one in dropped if one.reason == reason and not one.changes_result]
            lines += [f"Dropped ({reason}):", *keys]
        marked = [f"! {one.key} = {show(one.value)}: {one.reason}" for one in dropped if one.changes_result]
        lines += ["Dropped, and would change the result:", *marked] if marked else []
        return [printable(line) for line in lines + [f"Note: {note}" for note in self.notes]]

    def files(self) -> dict[str, str]:
        name = printable(self.draft.file.name)
        listing = "".join(f"    {line}\n" for line in self.report())
        notes = file.read_text(encoding="utf-8") if (file := self.recipe.file("README.md")) else ""
        return {
            "config.yaml": f"# Imported from {name}. README.md lists what was dropped.\n{to_yaml(self.config)}",
            "README.md": f"{notes}\n## Imported from {name}\n\n{listing}",
        }


def translate(file: Path, wanted: Recipe | None = None) -> Translation:
    node = reduce(merge, (layer.node for layer in read_chain(file)), Node({}, Place(file)))
    method, recipe = _method(node, file, wanted)
    schema = recipe.load_schema()
    given = _flatten(node, typed(node, schema, fill=False))
    draft = Draft(file, dict(given), dict(given))
    for key, value in given.items():
        if is_secret(key, value):
            draft.drop(key, "looks like a secret; export it in your shell")
    draft.drop("cluster", "the size of a job comes from --profile")
    keys = declared(schema)
    translate_training(draft, method)
    _drop_refused_vllm_kwargs(draft)
    translate_data(draft, [name.removeprefix("data.train.") for name in keys if name.startswith("data.train.")])
    given |= draft.left
    for key in list(draft.left):
        _keep_or_drop(draft, key, keys.get(aliases(schema).get(key, key)) or _mapping_above(key, schema), given)

    # An experiment holds only differences, but a reader will look for the learning rate and its like.
    defaults = {key["key"]: key["default"] for key in catalogue.keys(recipe) if not (key["required"] or key["often"])}
    differing = {name for name, value in draft.kept.items() if defaults.get(name, ...) != value}
    # A section that is set up and switched off would otherwise look as if its switch had been forgotten.
    switches = {f"{name.rpartition('.')[0]}.enabled" for name in differing}
    changed = [(name, value) for name, value in draft.kept.items() if name in differing | switches]
    order = list(keys)
    changed.sort(key=lambda item: order.index(item[0]))
    config = reduce(merge, (Node.of(v, node.place).under(name.split(".")) for name, v in changed), Node({}, node.place))
    return Translation(recipe, config.to_data(), draft, _notes(given))


def _method(node: Node, file: Path, wanted: Recipe | None) -> tuple[str, Recipe]:
    known = {
        alias.removeprefix(_ALIAS): recipe
        for recipe in components("recipes").values()
        for alias in recipe.aliases
        if alias.startswith(_ALIAS)
    }
    found = [name for name in known if name in node.value and wanted in (None, known[name])]
    if len(found) != 1:
        sections = ", ".join(name for name in known if wanted in (None, known[name]))
        fix = f"it needs exactly one of the sections {sections}" if sections else "leave out --method"
        raise InputError(f"{Place(file)}: not a NeMo-RL config{f' for {wanted.name}' if wanted else ''}; {fix}")
    return found[0], known[found[0]]


def _flatten(node: Node, data: dict[str, Any]) -> dict[str, Any]:
    """Every value by its dotted key. References to the environment stay, for the node to resolve."""
    references = References(data, {}, complete=False)
    flat = {}
    for key, leaf in node.leaves():
        try:
            value = references.value(key)
        except Unset:
            value = value_at(data, key)
        except Unresolved as error:
            raise InputError(printable(f"{leaf.place}: {dotted(key)}: {error}")) from None
        flat[dotted(key)] = None if value == "???" else value
    return flat


def _drop_refused_vllm_kwargs(draft: Draft) -> None:
    prefix = "policy.generation.vllm_kwargs."
    for key, value in list(draft.left.items()):
        if not key.startswith(prefix):
            continue
        name = key.removeprefix(prefix)
        if value in (None, {}):
            draft.drop(key, "not in use")
        elif fault := next(vllm_kwargs.faults(_nested(name, value)), None):
            draft.drop(key, fault.message, changes_result=not name.startswith("compilation_config"))


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _mapping_above(key: str, schema: Any) -> Declared | None:
    """The free-form mapping, such as chat_template_kwargs, that the key is in."""
    for name, target in ({name: name for name in declared(schema)} | aliases(schema)).items():
        found = declared(schema)[target]
        if key.startswith(f"{name}.") and any(get_origin(c) is dict for c in choices(found.field.annotation)):
            return found
    return None


def _fits(key: Declared, value: Any) -> bool:
    limited: Any = Annotated[key.field.annotation, key.field]
    try:
        TypeAdapter(limited).validate_python(value)
    except ValidationError:
        return False
    return True


def _keep_or_drop(draft: Draft, key: str, target: Declared | None, given: dict[str, Any]) -> None:
    if key not in draft.left:
        return
    value = draft.left[key]
    if target is None:
        draft.drop(key, *verdict(key, value, given))
    elif key not in (names := (target.name, *target.also)):
        inner = next(key.removeprefix(f"{name}.") for name in names if key.startswith(f"{name}."))
        value = draft.take(key, f"{target.name}.{inner}")
        draft.kept[target.name] = vllm_kwargs.merged(draft.kept.get(target.name) or {}, _nested(inner, value))
    elif _fits(target, value) or "${oc.env:" in str(value):
        draft.kept[target.name] = draft.take(key, target.name)
    elif value is None:
        draft.drop(key, "not in use")
    else:
        draft.drop(key, f"tp's {target.name} does not take this value", changes_result=True)


def _notes(given: dict[str, Any]) -> list[str]:
    notes = [_DEVIATION] if given.get("grpo.normalize_rewards") and given.get("grpo.use_leave_one_out_baseline") else []
    nodes = given.get("cluster.num_nodes", 1)
    each = given.get("cluster.gpus_per_node")
    if is_number(nodes) and is_number(each):
        notes.append(f"it was written for {nodes * each} GPU(s), as in --profile h200:{nodes * each}.")
    return notes
