"""An agent's episode beside the engine: from its calls to token ids, and from responses to its replies.

An agent sends whole conversations as text. Where one holds an earlier reply, that reply's ids are used as sampled.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tp.data.chat_template import open_thinking
from tp.data.example import Message
from tp.data.order import draw
from tp.envs.calls import Call, Calls, Reply
from tp.envs.pool import Answer
from tp.envs.tools import read_calls, without_calls
from tp.errors import InputError
from tp.inference.request import Request, Response, integers
from tp.rollout.conversation import EMPTY, TokenConversation
from tp.rollout.episode import Episode, EpisodeState, EpisodeTurn, Move


@dataclass(frozen=True)
class _Known:
    """A sequence up to the end of one of its replies."""

    sequence: int
    characters: int
    tokens: int


@dataclass(frozen=True)
class _Asked:
    call: Call
    key: int
    """Of its messages."""
    shown: list[Message]
    """Those after the last reply that is known."""
    text: str
    request: Request
    extends: _Known | None


class AgentState(EpisodeState):
    def __init__(self, *arguments: Any, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self._traces = self._seats[0].traces
        self._texts: list[str] = []
        """What each of those stands for."""
        self._known: list[_Known] = []
        self._as_sampled: dict[int, str] = {}
        """A reply's whole text, by the key of the conversation that ends with it as the agent has it."""
        self._times_asked = Counter[int]()
        self._open: list[_Asked] = []

    def observe(self, answer: Answer) -> Move | Episode:
        if not isinstance(answer, Calls):
            return super().observe(answer)
        left = self._tokens_left()
        if ended := self._over_limit(len(answer.calls), left):
            return ended
        try:
            self._open = [self._asked_by(call, left and max(1, left // len(answer.calls))) for call in answer.calls]
        except InputError as error:
            return self._finish("error", str(error))
        longest = max(len(asked.request.ids) for asked in self._open)
        return self._without_room(longest) or [asked.request for asked in self._open]

    def reply(self, responses: Sequence[Response]) -> list[Reply]:
        return [self._reply(asked, response) for asked, response in zip(self._open, responses, strict=True)]

    def _asked_by(self, call: Call, left: int | None) -> _Asked:
        key, messages, new = 0, [], 0
        for number, message in enumerate(call.messages, 1):
            calls = [one["function"] for one in message.get("tool_calls", ())]
            key = _extended(key, message["role"], message["content"], calls)
            if key in self._as_sampled:
                message, new = {"role": "assistant", "content": self._as_sampled[key]}, number
            messages.append(message)
        tokenizer = self._limits.tokenizer
        arguments = {**self._chat_template_kwargs, **call.chat_template_kwargs}
        text = TokenConversation(tokenizer, chat_template_kwargs=arguments).text_of(messages, call.tools)
        fitting = (one for one in self._known if text.startswith(self._texts[one.sequence][: one.characters]))
        known = max(fitting, key=lambda one: (one.characters, self._is_whole(one)), default=None)
        before = self._traces[known.sequence].ids[: known.tokens] if known else integers()
        ids = before + integers(tokenizer.encode(text[known.characters if known else 0 :]))
        # The seed follows from what is asked, and not from when, since an agent's threads may come in any order.
        asked_for = draw(key, call.tools, call.max_tokens, call.temperature, call.stop)
        self._times_asked[asked_for] += 1
        seed = draw(self._seed, asked_for, self._times_asked[asked_for])
        request = self._request(ids, seed, min(filter(None, (left, call.max_tokens)), default=None))
        request = replace(request, temperature=call.temperature, stop=(*request.stop, *call.stop))
        if known and self._is_whole(known):
            request = replace(request, known_routes=self._traces[known.sequence].known_routes)
        return _Asked(call, key, call.messages[new:], text, request, known)

    def _is_whole(self, known: _Known) -> bool:
        """Whether no other call has gone on from there."""
        return known.tokens == len(self._traces[known.sequence].ids)

    def _reply(self, asked: _Asked, response: Response) -> Reply:
        self._keep(asked, response)
        call, request = asked.call, asked.request
        opening = open_thinking(asked.text)
        text = opening + response.text
        room = self._limits.room(request)
        self._asked = call.messages
        self._turns.append(EpisodeTurn(0, asked.shown, text, len(response.ids), room, response.truncated))

        content = text.removesuffix(next((stop for stop in call.stop if text.endswith(stop)), ""))
        calls = read_calls(content, call.tools) if call.tools and call.may_call_tools else []
        if all(one["name"] for one in calls):
            content = without_calls(content) if calls else content
        else:  # the agent gets the text, as from any server
            calls = []
        whole = opening + self._limits.tokenizer.decode(response.ids)
        self._as_sampled[_extended(asked.key, "assistant", content, calls)] = whole
        return Reply(f"{request.seed:016x}", content, calls, response.truncated, len(request.ids), len(response.ids))

    def _keep(self, asked: _Asked, response: Response) -> None:
        """Each sampled token is trained once. In a second branch from one reply, that reply is only context."""
        ids, known = asked.request.ids, asked.extends
        text = asked.text + self._limits.tokenizer.decode(response.ids, keep_end=True)
        if known and self._is_whole(known):
            sequence = known.sequence
            self._traces[sequence] = self._traces[sequence].then(ids[known.tokens :], response)
            self._texts[sequence] = text
        else:
            sequence = len(self._traces)
            self._traces.append(EMPTY.then(ids, response))
            self._texts.append(text)
        self._known.append(_Known(sequence, len(text), len(self._traces[sequence].ids)))


def _extended(key: int, role: str, content: str, calls: Sequence[Any]) -> int:
    """A conversation's key with one more message. Clients differ in spacing, and in the order of arguments."""
    return draw(
        key, role, content.strip(), json.dumps([[one["name"], one["arguments"]] for one in calls], sort_keys=True)
    )
