"""Writes a config as YAML that reads back the same, here and in other YAML readers."""

from collections.abc import Iterator
from typing import Any

import yaml

from tp.config.node import Node, Place, dotted


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = text.isprintable() and Node(text, Place(""), bare=True).to_data() == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(data: Any, flow: bool = False) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9, default_flow_style=flow)


def inline(value: Any) -> str:
    return to_yaml([value], flow=True).strip()[1:-1]


def explained(stored: dict[str, Any], origins: Node) -> Iterator[dict[str, Any]]:
    """For each value, the place that set it and the values that it overrode, the latest first."""
    for key, leaf in Node.of(stored, Place("")).leaves():
        source = origins.get(key)
        # A mapping that was replaced whole held its own history of this key.
        past = [
            earlier
            for depth, node in reversed(list(enumerate(origins.follow(key))))
            for earlier in _history(node.replaced, key[depth:])
        ]
        yield {
            "key": dotted(key),
            "value": leaf.to_data(),
            "source": str(source.place) if source else "default",
            "overrode": [{"value": node.to_data(), "source": str(node.place)} for node in past],
        }


def _history(node: Node | None, key: tuple[str | int, ...]) -> Iterator[Node]:
    while node is not None:
        if not key:
            yield node
        elif isinstance(node.value, dict):
            yield from _history(node.value.get(key[0]), key[1:])
        node = node.replaced
