"""Shows rows as they were read, and as the model will see them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import click

from tp.cli.terminal import plain
from tp.data.dialects import REASONING
from tp.data.example import Example, Message
from tp.data.rows import as_text
from tp.data.tokens import ChatTokenizer, Tokens

_LONGEST = 1500
_BINS = 10
_BAR = 40


def as_record(example: Example) -> dict[str, Any]:
    optional = {
        name: getattr(example, name) for name in ("chosen", "rejected", "tools", "prefill", "chat_template_kwargs")
    }
    record = {"messages": example.messages, "answer": example.answer, "extra": dict(example.extra)}
    return record | {name: value for name, value in optional.items() if value}


def describe(example: Example) -> Iterator[str]:
    fields = [(turn["role"], _turn_text(turn)) for turn in example.messages]
    for name, turns in (("chosen", example.chosen), ("rejected", example.rejected)):
        fields += [(name, _turn_text(turn)) for turn in turns or ()]
    if example.answer is not None and example.answer != example.messages[-1]["content"]:
        fields.append(("answer", example.answer))
    others = {"prefill": example.prefill, "tools": example.tools, "extra": example.extra}
    fields += [(name, as_text(value)) for name, value in others.items() if value]
    for name, text in fields:
        yield click.style(f"  {name:<10}", bold=True) + _shortened(text).replace("\n", "\n" + " " * 12)


def _turn_text(turn: Message) -> str:
    calls = [f"calls {as_text(call['function'])}" for call in turn.get("tool_calls", ())]
    reasoning = f"reasons {turn[REASONING]}" if REASONING in turn else ""
    return "\n".join(filter(None, [reasoning, as_text(turn["content"]), *calls]))


def _shortened(text: str) -> str:
    over = len(text) - _LONGEST
    if over > 0:
        text = f"{text[: _LONGEST // 2]} … {over} more characters … {text[-_LONGEST // 2 :]}"
    return plain(text)


def sequences(example: Example, tokenizer: ChatTokenizer, last_only: bool) -> Sequence[Tokens]:
    if example.chosen:
        return tokenizer.pair(example)
    if example.prefill or all(turn["role"] != "assistant" for turn in example.messages):
        ids = tokenizer.prompt(example)
        return [Tokens(ids, [False] * len(ids))]
    return [tokenizer.conversation(example, last_only)]


def coloured(tokens: Tokens, tokenizer: ChatTokenizer) -> str:
    pieces = []
    for trained, run in groupby(zip(tokens.trained, tokens.ids, strict=True), key=lambda pair: pair[0]):
        pieces.append(marked(tokenizer.decode([token for _, token in run], keep_end=True), trained))
    return "".join(pieces)


def marked(text: str, trained: bool) -> str:
    """Trained tokens are green, and in ⟦brackets⟧ for where there is no colour."""
    text = _shortened(text)
    return click.style(f"⟦{text}⟧", fg="green") if trained else click.style(text, dim=True)


def histogram(lengths: Sequence[int]) -> Iterator[str]:
    ordered = sorted(lengths)
    least = ordered[0]
    most = ordered[-1]
    yield f"least {least}, median {ordered[len(ordered) // 2]}, 99% {ordered[len(ordered) * 99 // 100]}, most {most}"
    width = (most - least) // _BINS + 1
    counts = Counter((length - least) // width for length in lengths)
    for place in range(max(counts) + 1):
        start = least + place * width
        bar = "█" * -(-_BAR * counts[place] // max(counts.values()))
        yield f"{start:>7} to {start + width - 1:<7}{counts[place]:>6} {bar}"
