"""Checks what an environment returns, and reduces it to plain values that any process can read."""

import json
import math
from collections.abc import Iterable
from typing import Any

from tp.errors import InputError
from tp.extend.environment import Observation, Outcome


def checked(result: object, players: int = 1) -> Observation | Outcome:
    """An observation comes back with a list of messages, and an outcome with a reward for each seat."""
    if isinstance(result, Observation):
        if result.seat not in range(players):
            raise InputError(f"asked seat {result.seat!r} to act in a game of {players} player(s)")
        return Observation(
            _messages(result.messages),
            seat=int(result.seat),
            tools=None if result.tools is None else _mappings(result.tools, "tools"),
            fresh=bool(result.fresh),
            actions=tuple(map(str, result.actions)),
            reward=_number(result.reward, "reward"),
            invalid=bool(result.invalid),
        )
    if not isinstance(result, Outcome):
        raise InputError(f"returned {result!r:.80} instead of an Observation or an Outcome")
    rewards = list(result.reward) if isinstance(result.reward, Iterable) else [result.reward]
    if len(rewards) != players or isinstance(result.reward, dict | str):
        raise InputError(f"gave the reward {result.reward!r:.80} instead of a number for each of {players} player(s)")
    return Outcome(
        tuple(_number(reward, "reward") for reward in rewards),
        invalid=bool(result.invalid),
        reason=str(result.reason),
        metrics={str(name): _number(value, f"metric {name}") for name, value in result.metrics.items()},
    )


def _messages(given: object) -> list[dict[str, Any]]:
    messages = _mappings([{"role": "user", "content": given}] if isinstance(given, str) else given, "messages")
    for message in messages:
        if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
            raise InputError(f"gave the message {message!r:.80}, which needs a role and a content that are text")
    if not messages or messages[-1]["role"] == "assistant":
        raise InputError("gave an observation with nothing to reply to; end it with a user's or a tool's message")
    return messages


def _mappings(given: object, what: str) -> list[dict[str, Any]]:
    try:
        # A lone surrogate, as in a program's undecodable output, would stop the tokenizer.
        plain = json.loads(json.dumps(given, ensure_ascii=False).encode(errors="replace"))
    except (TypeError, ValueError):
        plain = None
    if not isinstance(plain, list) or not all(isinstance(item, dict) for item in plain):
        raise InputError(f"gave the {what} {given!r:.80} instead of a list of dicts of JSON values")
    return plain


def _number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"gave the {what} {value!r:.80} instead of a finite number")
    return number
