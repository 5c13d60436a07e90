"""Where data comes from, and how it becomes tokens. The key names are NeMo-RL's where it has the setting."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from tp.config.changes import changed_in
from tp.config.schema import Context, Finding, Section, setting
from tp.data import hosted
from tp.data.source_config import Need, ReadingConfig, SourceConfig, read_text
from tp.errors import InputError
from tp.models import hub

_PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
_OWN_ARGUMENTS = ("tokenize", "add_generation_prompt", "chat_template", "tools", "conversation", "messages")


class TokenizerConfig(Section):
    name: str | None = setting(None, "Model id or folder of the tokenizer; null is the model's own.")
    chat_template: str | None = setting(
        None, "A Jinja chat template, its file, or plain for the bare texts; null is the tokenizer's own."
    )
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Arguments of the template: enable_thinking, say.")

    def template_text(self, context: Context) -> str | None:
        template = self.chat_template
        if template is None or template == "default":  # NeMo-RL's word for it
            return None
        if template == "plain":
            return _PLAIN
        return template if "{{" in template or "{%" in template else read_text(template, context)

    def check_model(self, model_name: str, context: Context) -> Iterable[Finding]:
        """For the section that holds this one as ``tokenizer``. It judges a tokenizer that is on disk already."""
        name = self.name or model_name
        try:
            folder = hub.cached_folder(name, context)
        except InputError as error:
            yield from [Finding("tokenizer.name", str(error))] if self.name else []
            return
        if self.chat_template or not folder or not (folder / "tokenizer_config.json").is_file():
            return
        if not hub.has_chat_template(folder):
            yield Finding("tokenizer.chat_template", f"{name} has no chat template; give one here, or plain")

    def check(self, context: Context) -> Iterable[Finding]:
        for name in self.chat_template_kwargs or ():
            if name in _OWN_ARGUMENTS:
                yield Finding(f"chat_template_kwargs.{name}", "tp sets this argument itself; remove it")
        try:
            template = self.template_text(context)
        except InputError as error:
            yield Finding("chat_template", str(error))
            return
        if template:
            from jinja2 import Environment, TemplateSyntaxError

            try:  # the tag `generation` is transformers' own
                Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
                    re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
                )
            except TemplateSyntaxError as error:
                yield Finding("chat_template", f"line {error.lineno} of the template: {error.message}")


class DataConfig(Section):
    need: ClassVar[Need | None] = None
    """What the method needs of each row."""

    train: SourceConfig | list[SourceConfig] = setting(..., "The training data: one source, or a list of them.")
    validation: SourceConfig | list[SourceConfig] | None = setting(
        None, "The validation data: one source, or a list of them."
    )
    default: ReadingConfig = ReadingConfig()
    holdout: float = setting(0, "Share of the training rows to validate on, if nothing else gives any.", ge=0, lt=1)
    split_by: Literal["prompt", "row"] = changed_in(
        "tp/data",
        "1.1",
        setting(
            "prompt",
            "prompt holds out all rows of a prompt together, the same ones in every run. row draws single rows, by "
            "the run's seed.",
        ),
        before="row",
    )
    shuffle: bool = setting(True, "Read the training rows in a new order in each epoch.")

    def sources(self, part: Literal["train", "validation"]) -> dict[str, SourceConfig]:
        """The sources of one part, by their key."""
        given = (self.train if part == "train" else self.validation) or []
        keyed = {f"{part}.{i}": one for i, one in enumerate(given)} if isinstance(given, list) else {part: given}
        return {key: source.completed(self.default, part) for key, source in keyed.items()}

    def check(self, context: Context) -> Iterable[Finding]:
        from tp.data.checks import check_sources

        yield from check_sources(self.sources("train"), self.sources("validation"), self.need, context)
        if self.holdout > 0.5:
            yield Finding("holdout", f"validates on {self.holdout:.0%} of the rows, and trains on the rest", True)

    def fetch(self, context: Context) -> None:
        for source in (self.sources("train") | self.sources("validation")).values():
            if source.dataset_name and not source.data_path:
                hosted.fetch(source, context)


class PromptData(DataConfig):
    """For RL: a prompt in each row, and maybe an answer."""

    need = "prompts"


class ConversationData(DataConfig):
    """For SFT: each row has a reply to learn."""

    need = "conversations"


class PairData(DataConfig):
    """For preference methods: each row has a chosen and a rejected response."""

    need = "pairs"
