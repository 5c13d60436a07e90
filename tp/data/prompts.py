"""The prompt template and the system prompt that a config adds to each row."""

import re

from tp.data.example import Message
from tp.errors import InputError

# As in str.format, which NeMo-RL's templates are written for, {{x}} is {x}. But \boxed{} is never a place to fill.
_BRACES = re.compile(r"\{\{(?P<doubled>.*?)\}\}|\\[a-zA-Z]+\{\}|(?P<place>\{0?\})|.", re.DOTALL)


def template_parts(template: str) -> tuple[str, ...]:
    """The texts before, between and after the places for the prompt."""
    parts = [""]
    for match in _BRACES.finditer(template):
        if match["place"]:
            parts.append("")
        else:
            parts[-1] += match[0] if match["doubled"] is None else f"{{{match['doubled']}}}"
    if len(parts) == 1:
        raise InputError("the template has no {} for the prompt; add one, as in 'Solve this: {}'")
    return tuple(parts)


def framed(messages: list[Message], template: tuple[str, ...] | None, system: str | None) -> list[Message]:
    """The conversation with its first user message in the template, and a system prompt unless it has one."""
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if template and first is not None and isinstance(content := messages[first]["content"], str):
        messages = [*messages[:first], messages[first] | {"content": content.join(template)}, *messages[first + 1 :]]
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return messages
