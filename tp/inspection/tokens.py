"""The tokenizer and its chat template, tried on some rows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Literal

from tp.config.schema import Context, Finding
from tp.data.chat_template import BLANK_REPLY, PROBE, open_thinking
from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.rendering import DroppedByTemplate, Rendering
from tp.data.source_config import Need
from tp.data.tokens import ChatTokenizer, Tokens
from tp.errors import InputError
from tp.inspection.light_tokenizer import LightTokenizer
from tp.inspection.samples import own_reply, prompt_text

_KEY = "policy.tokenizer"
_MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")


@dataclass(frozen=True, kw_only=True)
class TokenTrial:
    tokenizer: TokenizerConfig
    model_name: str
    context: Context
    model_folder: Path | None
    vocabulary: int | None
    """The rows of the model's embedding."""
    need: Need | None
    last_only: bool
    has_environment: bool
    kinds: Sequence[Example] = ()
    train: Sequence[Example] = ()
    validation: Sequence[Example] = ()


@dataclass(frozen=True)
class TokenReport:
    findings: list[Finding]
    train: list[int] = field(default_factory=list)
    """The length of each row or, in RL, of each prompt."""
    validation: list[int] = field(default_factory=list)
    replies: list[int] = field(default_factory=list)
    """In RL, the length of each row's own reply."""
    thinking: Literal["on", "off"] | None = None
    """None where the template does not say."""
    common_prefix: int = 0
    """The tokens with which all rows begin, such as a system prompt."""


def encoded(tokenizer: ChatTokenizer, row: Example, need: str | None, last_only: bool) -> Sequence[Tokens]:
    """As the method would."""
    if row.chosen and need != "prompts":
        return tokenizer.pair(row)
    if need == "prompts":
        return [Tokens(tokenizer.prompt(row), [])]
    return [tokenizer.conversation(row, last_only)]


def try_tokens(trial: TokenTrial) -> TokenReport:
    try:
        tokenizer = ChatTokenizer(trial.tokenizer, trial.model_name, trial.context, LightTokenizer)
    except InputError as error:
        return TokenReport([Finding(_KEY, str(error))])
    findings: list[Finding] = []

    def length(row: Example) -> int:
        return max(len(tokens.ids) for tokens in encoded(tokenizer, row, trial.need, trial.last_only))

    try:
        findings += [*_against_the_model(tokenizer, trial), *_about_the_template(tokenizer, trial)]
        for row in trial.kinds:
            length(row)
        train, validation = list(map(length, trial.train)), list(map(length, trial.validation))
        findings += _about_the_rows(tokenizer, trial)
        thinking = _thinking(tokenizer, trial.train[0] if trial.train else PROBE)
    except InputError as error:
        return TokenReport([*findings, Finding("data", str(error))])
    replies = [len(tokenizer.encode(own_reply(row) or "")) for row in trial.train if trial.need == "prompts"]
    starts = [encoded(tokenizer, row, trial.need, trial.last_only)[0].ids for row in trial.train[:20]]
    columns = zip(*starts, strict=False) if len(starts) > 1 else ()
    common_prefix = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    return TokenReport(findings, train, validation, replies, thinking, common_prefix)


def _against_the_model(tokenizer: ChatTokenizer, trial: TokenTrial) -> Iterator[Finding]:
    name = trial.model_name
    if trial.vocabulary and tokenizer.size > trial.vocabulary:
        used = tokenizer.conversation(Example([*PROBE.messages, {"role": "assistant", "content": "!"}])).ids
        used += [
            token
            for row in trial.train[:20]
            for one in encoded(tokenizer, row, trial.need, trial.last_only)
            for token in one.ids
        ]
        is_fatal = max(used) >= trial.vocabulary or tokenizer.size > 1.01 * trial.vocabulary
        sizes = f"it has {tokenizer.size} tokens, and the embedding of {name} has {trial.vocabulary}"
        yield Finding(_KEY, f"{sizes}; use the model's own tokenizer, or resize the embedding", warning=not is_fatal)
    elif trial.tokenizer.name and trial.model_folder and (file := trial.model_folder / "tokenizer.json").exists():
        own, given = json.loads(file.read_bytes())["model"]["vocab"], tokenizer.vocabulary()
        if isinstance(own, dict) and sum(given.get(token) == i for token, i in own.items()) < 0.9 * len(own):
            yield Finding(f"{_KEY}.name", f"its ids mean other tokens than those that {name} has learned; remove it")
    if not tokenizer.end_ids:
        yield Finding(_KEY, "it has no end token, so no reply would end; set eos_token in tokenizer_config.json", True)


def _about_the_template(tokenizer: ChatTokenizer, trial: TokenTrial) -> Iterator[Finding]:
    chat, key = tokenizer.chat, f"{_KEY}.chat_template"
    for name in trial.tokenizer.chat_template_kwargs or ():
        if not re.search(rf"\b{re.escape(name)}\b", chat.source):
            message = "does nothing, since the chat template never reads it; remove it"
            yield Finding(f"{_KEY}.chat_template_kwargs.{name}", message, warning=True)
    text = chat.render(PROBE, [*PROBE.messages, BLANK_REPLY])
    if foreign := [marker for marker in _MARKER.findall(text) if len(tokenizer.encode(marker)) > 1]:
        message = f"it writes {foreign[0]}, which is no token of this tokenizer; take a template of the model's family"
        yield Finding(key, message, warning=True)
    if trial.need == "prompts" and trial.tokenizer.chat_template != "plain":
        before_reply = text.partition(BLANK_REPLY["content"])[0]
        if len(before_reply.rstrip()) > len(tokenizer.prompt_text(PROBE).rstrip()) and not chat.header(PROBE):
            message = "it ignores add_generation_prompt, so the model would not be asked for a reply; add that to it"
            yield Finding(key, message, warning=True)


def _about_the_rows(tokenizer: ChatTokenizer, trial: TokenTrial) -> list[Finding]:
    """Each doubt once, with the first row that raised it."""
    firsts: dict[str, str] = {}
    for row in (*trial.kinds, *trial.train[:20]):
        for doubt in _doubts(tokenizer, row, trial) if not row.is_plain_text else ():
            firsts.setdefault(doubt, row.origin)
    return [Finding("data", f"{origin}: {doubt}", warning=True) for doubt, origin in firsts.items()]


def _doubts(tokenizer: ChatTokenizer, row: Example, trial: TokenTrial) -> Iterator[str]:
    chat = tokenizer.chat
    for name in row.chat_template_kwargs:
        if not re.search(rf"\b{re.escape(name)}\b", chat.source):
            yield f"its {name} does nothing, since the chat template never reads it"
    closing = "" if tokenizer.closing_id is None else tokenizer.decode([tokenizer.closing_id], keep_end=True)
    if closing and closing in prompt_text(row) + (own_reply(row) or "") and trial.tokenizer.chat_template != "plain":
        yield f"its text holds {closing}, which the chat template adds again; remove it, or set chat_template to plain"
    if trial.has_environment:
        if row.prefill:
            yield "its prefill is not used, since the environment asks for each reply; remove it"
        return
    if row.tools and chat.render(row, row.prompt) == chat.render(replace(row, tools=None), row.prompt):
        yield "the chat template leaves out its tools, so the model does not see them; choose one that writes them"
    if trial.need == "prompts":
        rendering = Rendering(chat, row, row.prompt)
        try:
            for turn in range(len(row.prompt)):
                rendering.require_context(turn)
        except DroppedByTemplate as error:
            yield str(error).removeprefix(f"{row.origin}: ")


def _thinking(tokenizer: ChatTokenizer, row: Example) -> Literal["on", "off"] | None:
    if row.is_plain_text:
        return None
    text = tokenizer.prompt_text(replace(row, prefill=""))
    if text.rstrip().endswith("</think>"):
        return "off"
    return "on" if open_thinking(text) or "enable_thinking" in tokenizer.chat.source else None
