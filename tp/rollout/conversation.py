"""One player's side of an episode, as token ids. What was sampled stays as it was sampled."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tp.data.chat_template import open_thinking
from tp.data.example import Example, Message
from tp.data.tokens import ChatTokenizer
from tp.envs.tools import UNREAD_FORMS, read_calls, spelled_out
from tp.extend.environment import Action, Observation
from tp.inference.request import Response, Routes, floats, integers


@dataclass(frozen=True)
class Trace:
    """A token sequence that ends with a reply. Each reply in it was sampled from exactly the ids before it."""

    ids: "array[int]"
    sampled: "array[int]"
    """1 or 0 for each id."""
    logprobs: "array[float]"
    """Of the sampled ids."""
    versions: "array[int]"
    """Of the weights that sampled each of those."""
    rank: int | None = None
    """Of the engine that sampled the last reply."""
    routes: Routes | None = field(default=None, compare=False)
    """Under router replay, those of all ids but the last. Where they were not recorded, they are -1."""

    def then(self, given: Sequence[int], response: Response) -> Self:
        return type(self)(
            self.ids + integers(given) + integers(response.ids),
            self.sampled + array("B", [0]) * len(given) + array("B", [1]) * len(response.ids),
            self.logprobs + floats(response.logprobs),
            self.versions + integers(response.versions),
            response.rank,
            self._routes_with(response.routes, len(self.ids) + len(given) + len(response.ids) - 1),
        )

    def _routes_with(self, latest: Routes | None, length: int) -> Routes | None:
        """``latest`` end where the longer trace's do. They replace earlier ones where vLLM had other weights."""
        known = latest if latest is not None else self.routes
        if known is None:
            return None
        routes = np.full((length, *known.shape[1:]), -1, np.int16)
        if self.routes is not None:
            routes[: len(self.routes)] = self.routes
        if latest is not None:
            routes[length - len(latest) :] = latest
        return routes

    @property
    def known_routes(self) -> tuple[int, int]:
        """For a `Request` that goes on from it."""
        return (0, 0) if self.routes is None or not self.versions else (len(self.routes), self.versions[-1])


EMPTY = Trace(integers(), array("B"), floats(), integers())


class TokenConversation:
    """Call `ask` and `reply` in turn."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        render: Callable[[list[Message]], str | None] = lambda _: None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Where ``render`` gives a text, that takes the place of the chat template's."""
        self._arguments = chat_template_kwargs or {}
        self._tokenizer, self._own_text = tokenizer, render
        self.messages: list[Message] = []
        self.traces: list[Trace] = []
        self._tools: list[dict[str, Any]] = []
        self._knows_tools = True
        self._text = ""
        """What the ids so far stand for."""
        self._before = EMPTY
        self._given = list[int]()

    def show(self, observation: Observation) -> list[Message]:
        """In place of `ask`, for a player who takes messages and not ids."""
        assert isinstance(observation.messages, list)
        self.messages = observation.messages if observation.fresh else self.messages + observation.messages
        return self.messages

    def ask(self, observation: Observation) -> Sequence[int]:
        """The ids to sample from. They go on from the last sequence wherever the template's text does."""
        self.show(observation)
        text = self.text_of(self.messages, self._tools if observation.tools is None else observation.tools)
        # A template may rewrite earlier turns, as by dropping their thinking. Those are then mere context.
        goes_on = bool(self.traces) and text.startswith(self._text)
        self._before = self.traces[-1] if goes_on else EMPTY
        self._given = self._tokenizer.encode(text[len(self._text) :] if goes_on else text)
        self._text = text
        return self._before.ids + integers(self._given)

    @property
    def known_routes(self) -> tuple[int, int]:
        """For the request that `ask` has just given the ids of."""
        return self._before.known_routes

    def text_of(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """Up to where a reply begins."""
        if tools != self._tools:
            self._tools = tools
            self._knows_tools = not tools or self._template_suits(messages, tools)
        return self._render(messages, tools) if self._knows_tools else self._render(spelled_out(messages, tools))

    def _template_suits(self, messages: list[Message], tools: list[dict[str, Any]]) -> bool:
        """Whether it shows the tools, and has the model write its calls in a form that tp reads."""
        shows_them = self._render(messages, tools) != self._render(messages)
        return shows_them and not any(mark in self._tokenizer.chat.source for mark in UNREAD_FORMS)

    def reply(self, response: Response) -> Action:
        if self._before is not EMPTY:
            self.traces.pop()
        self.traces.append(self._before.then(self._given, response))
        text = open_thinking(self._text) + response.text
        self._text += self._tokenizer.decode(response.ids, keep_end=True)
        # Calls stay in the text: written out again by the template, they would seldom be what was sampled.
        self.messages = [*self.messages, {"role": "assistant", "content": text}]
        calls = read_calls(text, self._tools) if self._tools else []
        return Action(text, tool_calls=calls, truncated=response.truncated)

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        example = Example(messages, tools=tools or None, origin="an observation", chat_template_kwargs=self._arguments)
        return self._own_text(messages) or self._tokenizer.prompt_text(example)
