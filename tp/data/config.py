"""Where data comes from, and how it becomes tokens. The key names are NeMo-RL's where it has the setting."""

import codecs
import re
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.plan import hub

Need = Literal["prompts", "conversations", "pairs"]
_PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
_OWN_ARGUMENTS = ("tokenize", "add_generation_prompt", "chat_template", "tools", "conversation", "messages")


def read_text(path: str, context: Context) -> str:
    """A small text file that a setting names."""
    from tp.data.text import open_text

    if not (file := context.locate(path)).is_file():
        raise InputError(f"there is no file {file}; check the path")
    with open_text(file) as text:
        return text.read()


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
        if self.chat_template or not folder or not (file := folder / "tokenizer_config.json").is_file():
            return
        if b'"chat_template"' not in file.read_bytes() and not any(folder.glob("*chat_template*")):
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


class ReadingConfig(Section):
    """How rows become conversations. What a source leaves at null comes from ``data.default``."""

    input_key: str | None = setting(None, "The column with the prompt; null finds it by its name.")
    prompt_key: str | None = setting(None, "Another name for input_key, usual for preference data.")
    output_key: str | None = setting(None, "The column with the response, or with the answer that rewards get.")
    chat_key: str | None = setting(None, "The column with a list of messages.")
    chosen_key: str | None = setting(None, "The column with the preferred response.")
    rejected_key: str | None = setting(None, "The column with the other response.")
    system_key: str | None = setting(None, "The column with a system prompt.")
    tool_key: str | None = setting(None, "The column with the tools' definitions.")
    prompt_template: str | None = setting(None, "Text around the first user message, which takes the place of {}.")
    prompt_file: str | None = setting(None, "A file with that template.")
    system_prompt: str | None = setting(None, "The system prompt of rows that have none.")
    system_prompt_file: str | None = setting(None, "A file with that system prompt.")
    encoding: str | None = setting(None, "The text encoding, such as cp1252; null is UTF-8, UTF-16 or UTF-32.")
    skip_bad_rows: bool | None = setting(None, "Count and report rows that cannot be read, instead of stopping.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and "".encode(name).decode(name) + codecs.lookup(name).name
        except (LookupError, UnicodeError):
            raise ValueError(f"unknown encoding {name}; give one such as cp1252 or shift_jis") from None

    def check(self, context: Context) -> Iterable[Finding]:
        from tp.data.prompts import template_parts

        for first, second in _ALTERNATIVES:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                yield Finding(second, f"{first} is set too; keep one of them")
        for key in ("prompt_template", "prompt_file", "system_prompt_file"):
            if (value := getattr(self, key)) is None:
                continue
            try:
                text = read_text(value, context) if key.endswith("_file") else value
                if key.startswith("prompt"):
                    template_parts(text)
            except InputError as error:
                yield Finding(key, str(error))


_ALTERNATIVES = (
    ("input_key", "prompt_key"),
    ("prompt_template", "prompt_file"),
    ("system_prompt", "system_prompt_file"),
)


class SourceConfig(ReadingConfig):
    data_path: str | None = setting(None, "A file, folder or glob. It wins over dataset_name.", often=True)
    dataset_name: str | None = setting(None, "A Hugging Face data set, such as openai/gsm8k.")
    subset: str | None = setting(None, "Which of that data set's configurations.")
    split: str | None = setting(None, "Which of its splits; null is train, or validation under data.validation.")
    weight: float | None = setting(None, "This source's share of a mix; null takes each row once.", gt=0)
    split_validation_size: float = setting(0, "Rows to cut off for validation: a share below 1, or a count.", ge=0)
    seed: int | None = setting(None, "Chooses those rows; null is the run's seed.", ge=0)

    def completed(self, default: ReadingConfig, split: str) -> "SourceConfig":
        """This source with ``data.default`` filled in."""
        own = {key for key in ReadingConfig.model_fields if getattr(self, key) is not None}
        own |= {key for pair in _ALTERNATIVES if own.intersection(pair) for key in pair}
        rest = {key: getattr(default, key) for key in ReadingConfig.model_fields if key not in own}
        return self.model_copy(update=rest | {"split": self.split or split})

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if not (self.data_path or self.dataset_name):
            yield Finding("data_path", "no data is named; give a file here or with --train-data, or set dataset_name")
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            yield Finding("split_validation_size", "is neither a share below 1 nor a whole number of rows")


class DataConfig(Section):
    need: ClassVar[Need | None] = None
    """What the method needs of each row."""

    train: SourceConfig | list[SourceConfig] = setting(..., "The training data: one source, or a list of them.")
    validation: SourceConfig | list[SourceConfig] | None = setting(None, "The validation data, likewise.")
    default: ReadingConfig = ReadingConfig()
    holdout: float = setting(0, "Share of the training rows to validate on, if nothing else gives any.", ge=0, lt=1)
    shuffle: bool = setting(True, "Read the training rows in a new order in each epoch.")

    def sources(self, part: Literal["train", "validation"]) -> dict[str, SourceConfig]:
        """The sources of one part, by their key."""
        given = getattr(self, part) or []
        keyed = {f"{part}.{i}": one for i, one in enumerate(given)} if isinstance(given, list) else {part: given}
        return {key: source.completed(self.default, part) for key, source in keyed.items()}

    def check(self, context: Context) -> Iterable[Finding]:
        from tp.data.preflight import check_sources

        return check_sources(self, context)

    def fetch(self, context: Context) -> None:
        from tp.data.preflight import fetch_sources

        fetch_sources(self, context)


class PromptData(DataConfig):
    """For RL: a prompt in each row, and maybe an answer."""

    need = "prompts"


class ConversationData(DataConfig):
    """For SFT: each row has a reply to learn."""

    need = "conversations"


class PairData(DataConfig):
    """For preference methods: each row has a chosen and a rejected response."""

    need = "pairs"
