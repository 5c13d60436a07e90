"""Gives YAML's unquoted text the types that the schema declares."""

from dataclasses import replace
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from tp.config.keys import choices, default_of, item_of, section_of, takes_text
from tp.config.node import Node


def typed(node: Node, annotation: Any, fill: bool = True) -> Any:
    """Plain data. A value that fits no declared type stays text, for pydantic to refuse.

    With ``fill``, a required section that is absent becomes an empty one, so that errors name the keys in it.
    """
    if Node in choices(annotation):
        return node if node.children() or node.to_data() is not None else Node({}, node.place)
    if isinstance(node.value, list):
        return [typed(item, item_of(annotation, index), fill) for index, item in enumerate(node.value)]
    if not isinstance(node.value, dict):
        return _scalar(node, choices(annotation))
    section = section_of(annotation, {name: child.value for name, child in node.value.items()})
    if section is None:
        return {name: typed(child, item_of(annotation, name), fill) for name, child in node.value.items()}
    fields = {field.alias or name: field for name, field in section.model_fields.items()}
    data = {
        name: typed(child, fields[name].annotation if name in fields else Any, fill)
        for name, child in node.value.items()
    }
    for name, field in fields.items():
        if fill and data.get(name) is None and field.is_required() and is_section(field.annotation):
            data[name] = typed(Node({}, node.place), field.annotation)
    return data


def is_section(annotation: Any) -> bool:
    """A section that can't be null."""
    return section_of(annotation) is not None and NoneType not in choices(annotation)


def _scalar(node: Node, accepted: list[Any]) -> Any:
    if not node.bare and (not isinstance(node.value, str) or any(map(takes_text, accepted))):
        return node.value
    value = replace(node, bare=True).to_data()
    if value is None:
        return None if node.bare else node.value
    literals = [member for choice in accepted if get_origin(choice) is Literal for member in get_args(choice)]
    if Any in accepted or type(value) in accepted or any(type(x) is type(value) and x == value for x in literals):
        return value
    if type(value) is int and float in accepted:
        return float(value)
    if type(value) is float and int in accepted and str not in accepted and value.is_integer():
        return int(value)  # max_num_steps: 1e6
    return node.value


def with_defaults(data: Any, annotation: Any) -> Any:
    """The data in the schema's order, with the default of every key that it leaves out."""
    if isinstance(data, list):
        return [with_defaults(item, item_of(annotation, index)) for index, item in enumerate(data)]
    if not isinstance(data, dict) or (section := section_of(annotation, data)) is None:
        return data
    known = {
        name: with_defaults(data[name], field.annotation) if name in data else default_of(field)
        for name, field in section.model_fields.items()
        if name in data or not field.is_required()
    }
    return known | {name: value for name, value in data.items() if name not in known}
