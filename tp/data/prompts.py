"""The prompt template and the system prompt that a config adds to each row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tp.data.example import Message
from tp.data.rows import BadRow, as_text, column_name, inside
from tp.errors import InputError

# As in str.format, which NeMo-RL's templates are written for, {{x}} is {x}. But braces of LaTeX are no place to fill.
_BRACES = re.compile(
    r"\{\{(?P<doubled>.*?)\}\}"
    r"|\\[a-zA-Z]+\{\}|(?P<prompt>\{0?\})"
    r"|(?:\\[a-zA-Z]+|[_^])(?:\{[^\W\d]\w*\})+|\{(?P<column>[^\W\d][\w.-]*)\}|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class _Place:
    column: str | None
    """None is the prompt."""


@dataclass(frozen=True)
class PromptTemplate:
    parts: tuple[str | _Place, ...]

    @classmethod
    def read(cls, template: str) -> "PromptTemplate":
        parts: list[str | _Place] = [""]
        for match in _BRACES.finditer(template):
            if match["prompt"] or match["column"]:
                parts += [_Place(match["column"]), ""]
            else:
                text = match[0] if match["doubled"] is None else match[0][1:-1]
                parts[-1] = f"{parts[-1]}{text}"
        if len(parts) == 1:
            raise InputError("the template has no {} for the prompt; add one, as in 'Solve this: {}'")
        return cls(tuple(parts))

    @cached_property
    def takes_prompt(self) -> bool:
        return _Place(None) in self.parts

    @cached_property
    def names(self) -> list[str]:
        """The columns that it names. Dots reach inside one."""
        return [part.column for part in self.parts if isinstance(part, _Place) and part.column]

    def cells(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For each of its names that the row has."""
        spelled = {column_name(name): cell for name, cell in values.items()}
        paths = {name: name.split(".") for name in self.names}
        return {
            name: inside(spelled[column_name(column)], keys)
            for name, (column, *keys) in paths.items()
            if column_name(column) in spelled
        }

    def fill(self, prompt: str, cells: Mapping[str, Any]) -> str:
        """A name that is no column stays as it is written."""
        if not (self.takes_prompt or cells):
            raise BadRow(f"has no column {self.names[0]}, which the prompt template names; write {{}} for the prompt")

        def text(place: _Place) -> str:
            if place.column is None:
                return prompt
            return _cell_text(cells[place.column]) if place.column in cells else f"{{{place.column}}}"

        return "".join(part if isinstance(part, str) else text(part) for part in self.parts)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, list):
        return "\n".join(map(as_text, cell))
    return "" if cell is None else as_text(cell)


def framed(
    messages: list[Message], template: PromptTemplate | None, cells: Mapping[str, Any], system: str | None
) -> list[Message]:
    """The conversation with its first user message in the template, and a system prompt unless it has one."""
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), None) if template else None
    if template and first is not None and isinstance(content := messages[first]["content"], str):
        filled = messages[first] | {"content": template.fill(content, cells)}
        messages = [*messages[:first], filled, *messages[first + 1 :]]
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return messages
