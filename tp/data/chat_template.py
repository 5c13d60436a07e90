"""Conversations ▶ text. It gives each template reasoning and tool results in the form that this template reads."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tp.data.dialects import REASONING, REASONING_KEYS
from tp.data.example import Example, Message
from tp.data.thinking import after_thinking, analysis, has_channels
from tp.data.turns import as_parts
from tp.errors import InputError

MARK = "\U0010fffd"
"""A private character. It stands in for a text, to show where the template puts that."""
PROBE = Example([{"role": "user", "content": "?"}], origin="policy.tokenizer")
BLANK_REPLY = {"role": "assistant", "content": MARK}
_OPEN_THINKING = re.compile(r"(?:<(?:\w+:)?think(?:ing)?>|\[THINK\])\s*\Z")
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


def shared_length(first: str, second: str) -> int:
    """Of the common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def open_thinking(prompt_text: str) -> str:
    """The tag with which a prompt has begun the reply's thinking, if any."""
    found = _OPEN_THINKING.search(prompt_text[-40:])
    return found[0] if found else ""


class ChatTemplate:
    def __init__(self, tokenizer: Any, own_text: str | None, arguments: Mapping[str, Any], *, adapts: bool) -> None:
        """Unless it ``adapts``, turns go to the template as they are."""
        self._tokenizer = tokenizer
        self._own_text = own_text
        self._arguments = arguments
        self._adapts = adapts
        self._headers: dict[str, str] = {}
        self._typed = False  # the templates of some vision models render only typed parts
        self._typed = not self._shows_mark([{"role": "user", "content": MARK}])

    @property
    def source(self) -> str:
        return str(self._own_text or self._tokenizer.chat_template)

    def render(self, example: Example, messages: list[Message], *, ask: bool = False) -> str:
        """``example`` gives the tools and the arguments. With ``ask`` the text ends where a reply begins."""
        return self._apply(example, list(map(self._adapted, messages)) if self._adapts else messages, ask)

    def header(self, example: Example) -> str:
        """What it writes to ask for a reply."""
        key = json.dumps(example.chat_template_kwargs, default=str)
        if key not in self._headers:
            probe = Example(PROBE.messages, origin=example.origin, chat_template_kwargs=example.chat_template_kwargs)
            asked, silent = (self.render(probe, probe.messages, ask=ask) for ask in (True, False))
            self._headers[key] = asked[shared_length(asked, silent) :]
        return self._headers[key]

    def _adapted(self, turn: Message) -> Message:
        content = turn["content"]
        if turn["role"] == "tool" and isinstance(content, str) and "<tool_response>" in self.source:
            wrapped = _WRAPPED_RESULT.fullmatch(content)
            return turn | {"content": wrapped[1]} if wrapped else turn
        if turn["role"] == "assistant" and isinstance(content, str) and self._refuses_channels(content):
            turn = turn | {"content": after_thinking(content), REASONING: analysis(content)}
        if REASONING not in turn:
            return turn
        rest = {key: value for key, value in turn.items() if key != REASONING}
        if self._reasoning_key:
            return rest | {self._reasoning_key: turn[REASONING]}
        thinking = f"<think>\n{turn[REASONING].strip()}\n</think>\n\n"
        return rest | {"content": thinking + content if isinstance(content, str) else as_parts(thinking) + content}

    def _refuses_channels(self, content: str) -> bool:
        """gpt-oss's template does not take a reply as the model wrote it, but only its parts."""
        return has_channels(content) and "<|channel|>analysis" in self.source

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key of a turn from which it reads reasoning. Without one, reasoning goes into the content."""
        replies = {key: {"role": "assistant", "content": "!", key: MARK} for key in REASONING_KEYS}
        return next((key for key, reply in replies.items() if self._shows_mark([*PROBE.messages, reply])), None)

    def _shows_mark(self, messages: list[Message]) -> bool:
        try:
            return MARK in self._apply(PROBE, messages, False)
        except InputError:
            return False

    def _apply(self, example: Example, messages: list[Message], ask: bool) -> str:
        if self._typed:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        own = {"tools": example.tools, "chat_template": self._own_text, "add_generation_prompt": ask, "tokenize": False}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, **{**self._arguments, **example.chat_template_kwargs, **own}
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(str(error).split())
            raise InputError(f"{example.origin}: the chat template cannot render this: {cause}") from None
