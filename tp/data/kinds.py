"""What tells rows apart: the prompt, for holding out, and the build, for trying each kind before a job starts."""

from collections.abc import Hashable
from hashlib import blake2b

from tp.data.dialects import REASONING
from tp.data.example import Example, Message
from tp.data.rows import as_text


def prompt_key(example: Example) -> bytes:
    """Eight bytes, equal for rows that ask the same, whatever their spacing."""
    asked = " \0 ".join([as_text(turn["content"]) for turn in example.prompt or example.messages]) or example.origin
    return blake2b(" ".join(asked.split()).encode(errors="replace"), digest_size=8).digest()


def kind_of(example: Example) -> Hashable:
    """Rows of one kind fare alike with a chat template and with a reward."""
    if not example.messages:
        return example._task
    turns = example.messages + example.chosen + (example.rejected or []) if example.chosen else example.messages
    *earlier, last = map(_build, turns)
    own = example.tools is None, example.answer is None, not example.prefill, *example.chat_template_kwargs
    return frozenset(earlier), last, own, tuple(example.extra), example._task


def _build(turn: Message) -> Hashable:
    thinks = "</think>" in turn["content"]
    if len(turn) == 2:
        return turn["role"], thinks
    calls = min(2, len(turn.get("tool_calls", ())))
    return turn["role"], thinks, REASONING in turn, calls, bool(turn["content"]), turn.get("weight") == 0
