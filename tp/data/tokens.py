"""Conversations ▶ token ids, through the model's chat template."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from json import dumps, loads
from pathlib import Path
from typing import Any

from tp.config.schema import Context
from tp.data.chat_template import BLANK_REPLY, MARK, PROBE, ChatTemplate, open_thinking
from tp.data.config import TokenizerConfig
from tp.data.example import Example, Message
from tp.data.rendering import Rendering
from tp.errors import InputError
from tp.models import hub


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool]
    """For each id, whether the model learns to predict it."""


def _by_transformers(folder: Path) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError("tokenising needs transformers; run: pip install 'tp-slurm[train]'") from None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None


class ChatTokenizer:
    """The ids are those of the template's rendering, as a server makes them: the tokenizer adds no start token."""

    shows_images = False
    """Set by a processor that replaces the token which the template writes for an image."""

    def __init__(
        self, config: TokenizerConfig, model_name: str, context: Context, load: Callable[[Path], Any] = _by_transformers
    ) -> None:
        name = config.name or model_name
        self.folder = hub.fetch_tokenizer(name, context)
        self.template = config.template_text(context)
        """The template that replaces the tokenizer's own, if any."""
        self._arguments = config.chat_template_kwargs or {}
        self._tokenizer = load(self.folder)
        if not self._tokenizer.chat_template and (file := self.folder / "chat_template.json").exists():
            self._tokenizer.chat_template = loads(file.read_bytes())["chat_template"]  # a processor's
        if not (self.template or self._tokenizer.chat_template):
            raise InputError(f"{name} has no chat template; set policy.tokenizer.chat_template to one, or to plain")
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.pad_id: int | None = getattr(self._tokenizer, "pad_token_id", None)
        self._refuses_drops = context._reader > 1
        self.chat = ChatTemplate(self._tokenizer, self.template, self._arguments, adapts=context._reader > 1)
        self.closing_id = self._find_closing_id()
        """The special token with which the template closes a reply, if any."""
        self.end_ids = self._find_end_ids()
        """The tokens that end a reply."""

    def prompt(self, example: Example) -> list[int]:
        """The ids that sampling starts from."""
        return self.encode(self.prompt_text(example))

    def prompt_text(self, example: Example) -> str:
        self._require_text(example, example.prompt)
        text = self.chat.render(example, example.prompt, ask=True)
        opened = open_thinking(text)
        if opened and example.prefill.lstrip().startswith(opened.strip()):
            text = text.removesuffix(opened)
        return text + example.prefill

    def opening(self, example: Example) -> str:
        """What the prompt has written of the reply: a tag that opens the thinking, and the row's prefill."""
        return open_thinking(self.prompt_text(example).removesuffix(example.prefill)) + example.prefill

    def conversation(self, example: Example, last_only: bool = False) -> Tokens:
        """The whole conversation. The assistant's turns are trained, each with its end token."""
        if example.is_plain_text:
            return self._plain_text(example.messages[0]["content"])
        replies = [i for i, message in enumerate(example.messages) if message["role"] == "assistant"]
        return self._tokens(example, example.messages, replies[-1] if last_only and replies else 0)

    def pair(self, example: Example) -> tuple[Tokens, Tokens]:
        """The chosen and the rejected conversation. Nothing of their shared context is trained."""
        if example.chosen is None or example.rejected is None:
            raise InputError(f"{example.origin}: has no chosen and rejected responses")
        context = example.messages
        chosen = context + example.chosen
        rejected = context + example.rejected
        return self._tokens(example, chosen, len(context)), self._tokens(example, rejected, len(context))

    def whole(self, example: Example, messages: list[Message]) -> list[int]:
        """Just what ``apply_chat_template`` gives, which is what a reward model reads."""
        self._require_text(example, messages)
        return self.encode(self.chat.render(example, messages))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def decode(self, ids: Sequence[int], *, keep_end: bool = False) -> str:
        """The text without a final end token. Ids that the model has and the tokenizer lacks have no text."""
        if len(ids) and ids[-1] in self.end_ids and not keep_end:
            ids = ids[:-1]
        # Other special tokens stay: some models write their tool calls and thinking with them.
        known = [i for i in ids if 0 <= i < self.size]
        return str(self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def fingerprint(self) -> str:
        made_of = [self._tokenizer.get_vocab(), self.template or self._tokenizer.chat_template, self._arguments]
        return sha256(dumps(made_of, sort_keys=True).encode()).hexdigest()[:16]

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def _require_text(self, example: Example, messages: list[Message]) -> None:
        if not self.shows_images and any(not isinstance(message["content"], str) for message in messages):
            raise InputError(f"{example.origin}: has images or other media, and this tokenizer reads only text")

    def _find_closing_id(self) -> int | None:
        closing = self.chat.render(PROBE, [*PROBE.messages, BLANK_REPLY]).partition(MARK)[2].strip()
        added = self._tokenizer.added_tokens_decoder
        return next((i for i in self.encode(closing)[:1] if i in added and added[i].special), None)

    def _find_end_ids(self) -> list[int]:
        """A base model's config often lacks the token with which its template closes a turn."""
        ends = [self._tokenizer.eos_token_id]
        file = self.folder / "generation_config.json"
        if file.exists():
            listed = loads(file.read_bytes()).get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        return [i for i in dict.fromkeys([*ends, self.closing_id]) if i is not None]

    def _plain_text(self, text: str) -> Tokens:
        """As in pretraining: with any start token that the tokenizer adds, and an end token."""
        ids = list(self._tokenizer(text, verbose=False)["input_ids"])
        if self.end_ids and ids[-1] not in self.end_ids:
            ids.append(self.end_ids[0])
        return Tokens(ids, [False] + [True] * (len(ids) - 1))

    def _tokens(self, example: Example, messages: list[Message], first: int) -> Tokens:
        """Renders once and tokenises once, so no turn is cut where the tokenizer would have merged."""
        self._require_text(example, messages)
        rendering = Rendering(self.chat, example, messages)
        text = rendering.text
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = list(encoded["input_ids"])
        starts, ends = ([offsets[side] for offsets in encoded["offset_mapping"]] for side in (0, 1))
        trained = [False] * len(ids)
        floor = 0
        for turn, message in enumerate(messages):
            is_reply = message["role"] == "assistant"
            if is_reply:
                start, floor = rendering.span(turn, floor)
            if not is_reply or turn < first or message.get("weight") == 0:
                if self._refuses_drops:
                    rendering.require_context(turn)
                continue
            begin = bisect_right(ends, start)
            stop = bisect_left(starts, floor)
            if self._refuses_drops:
                rendering.require_reply(turn, start, floor)
            final = turn == len(messages) - 1
            # The end token follows the reply, at most after some space; nothing else follows the final reply.
            for i in range(max(begin, stop - 1), len(ids)):
                if ids[i] in self.end_ids:
                    stop = i + 1
                    break
                if i >= stop and not final and text[starts[i] : ends[i]].strip():
                    break
            else:
                if final and self.end_ids:  # a template without one would teach the model never to stop
                    ids.append(self.end_ids[0])
                    stop = len(ids)
            trained[begin:stop] = [True] * (stop - begin)
        return Tokens(ids, trained)
