"""A conversation as its chat template renders it: where each reply lies, and whether all that it holds is there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tp.data.chat_template import BLANK_REPLY, MARK, ChatTemplate, shared_length
from tp.data.dialects import REASONING
from tp.data.example import Example, Message
from tp.errors import InputError

_THINK_TAGS = re.compile(r"(</?think>)")
_ANOTHER_TEMPLATE = "set policy.tokenizer.chat_template to a template that"
_Kind = Literal["text", "reasoning", "tool call"]


class DroppedByTemplate(InputError):
    """The chat template leaves out something that a conversation holds."""


@dataclass(frozen=True)
class _Piece:
    kind: _Kind
    texts: list[str]
    """It is there if all of these are."""
    changed: Message
    """Its turn, with this piece altered. Where it is escaped or rewritten, the rendering then changes all the same."""


class Rendering:
    def __init__(self, template: ChatTemplate, example: Example, messages: list[Message]) -> None:
        self._template = template
        self._example = example
        self._messages = messages
        self.text = template.render(example, messages)

    def span(self, turn: int, floor: int) -> tuple[int, int]:
        """Where a reply lies, after ``floor``: the part that changes when the reply is replaced.

        Rendering ever longer prefixes would not do, since many templates rewrite a turn once another follows it.
        """
        messages, text = self._messages, self.text
        calls = messages[turn].get("tool_calls")
        # Some templates refuse a tool's result that follows no call, and others write it into the reply's turn.
        later = range(turn + 1, len(messages))
        following = next((i for i in later if not calls or messages[i]["role"] == "user"), len(messages))
        other = self._render([*messages[:turn], BLANK_REPLY, *messages[following:]])
        if MARK not in other:
            raise InputError(
                f"{self._example.origin}: the chat template leaves out the assistant's turn; choose another"
            )
        start = max(floor, shared_length(text, other))
        stop = self._end_of_calls(turn) if calls else None
        if stop is None:
            other = self._with(turn, BLANK_REPLY) if calls else other
            stop = len(text) - shared_length(text[start:][::-1], other[start:][::-1])
        # What the template puts between the generation prompt and the reply, such as <think>, is sampled too.
        header = self._template.header(self._example)
        found = text.rfind(header, floor, start)
        return (start if found < 0 else found + len(header)), stop

    def _end_of_calls(self, turn: int) -> int | None:
        """From inside its last call on, the turn reads as it would at the end of the conversation."""
        reply = self._messages[turn]
        changed = _with_call_changed(reply, len(reply["tool_calls"]) - 1)
        if (other := self._with(turn, changed)) == self.text:
            return None
        inside = shared_length(self.text, other)
        alone, changed_alone = (self._render([*self._messages[:turn], one]) for one in (reply, changed))
        rest = alone[shared_length(alone, changed_alone) :].rstrip()
        return inside + shared_length(self.text[inside:], rest)

    def require_reply(self, turn: int, start: int, stop: int) -> None:
        """The trained text lies between these."""
        trained = self.text[start:stop]
        for piece in _pieces(self._messages[turn]):
            if all(text in trained for text in piece.texts):
                continue
            changed = self._with(turn, piece.changed)
            if changed == self.text or not start <= shared_length(self.text, changed) <= stop:
                raise self._dropped(turn, piece.kind)

    def require_context(self, turn: int) -> None:
        """A turn that is not trained may lose its reasoning, as it would when a server renders it."""
        for piece in _pieces(self._messages[turn]):
            is_there = piece.kind == "reasoning" or all(text in self.text for text in piece.texts)
            if not is_there and self._with(turn, piece.changed) == self.text:
                raise self._dropped(turn, piece.kind)

    def _dropped(self, turn: int, kind: _Kind) -> DroppedByTemplate:
        role = self._messages[turn]["role"]
        if kind != "reasoning":
            fix = f"{_ANOTHER_TEMPLATE} writes {'tool calls' if kind == 'tool call' else 'it'}"
        elif any(later["role"] == "user" for later in self._messages[turn:]):
            fix = (
                "train the last reply alone with sft.only_unmask_final, set data.default.drop_reasoning to "
                f"earlier_turns, or {_ANOTHER_TEMPLATE} keeps it"
            )
        else:
            fix = f"{_ANOTHER_TEMPLATE} keeps it, or train without it by setting data.default.drop_reasoning to all"
        return DroppedByTemplate(
            f"{self._example.origin}: the chat template drops the {kind} of message {turn + 1} ({role}); {fix}"
        )

    def _with(self, turn: int, message: Message) -> str:
        return self._render([*self._messages[:turn], message, *self._messages[turn + 1 :]])

    def _render(self, messages: list[Message]) -> str:
        return self._template.render(self._example, messages)


def _pieces(turn: Message) -> Iterator[_Piece]:
    for number, call in enumerate(turn.get("tool_calls", ())):
        function = call["function"]
        arguments = function["arguments"]
        values = [*arguments, *arguments.values()] if isinstance(arguments, dict) else [arguments]
        yield _Piece("tool call", [function["name"], *map(str, values)], _with_call_changed(turn, number))
    if isinstance(reasoning := turn.get(REASONING), str):
        yield _Piece("reasoning", [reasoning.strip()], turn | {REASONING: _marked(reasoning)})
    if not isinstance(turn["content"], str):
        return
    parts = _THINK_TAGS.split(turn["content"]) if turn["role"] == "assistant" else [turn["content"]]
    for number in range(0, len(parts), 2):
        if text := parts[number].strip():
            changed = "".join([*parts[:number], _marked(parts[number]), *parts[number + 1 :]])
            yield _Piece("reasoning" if "</think>" in parts[number:] else "text", [text], turn | {"content": changed})


def _marked(text: str) -> str:
    return f"{MARK}{text}{MARK}"


def _with_call_changed(turn: Message, number: int) -> Message:
    calls = list(turn["tool_calls"])
    function = calls[number]["function"]
    arguments = function["arguments"]
    has_arguments = arguments and isinstance(arguments, dict)
    change = {"arguments": arguments | {MARK: MARK}} if has_arguments else {"name": MARK + function["name"]}
    calls[number] = calls[number] | {"function": function | change}
    return turn | {"tool_calls": calls}
