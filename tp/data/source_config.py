"""One source of data: where it is, and how its rows are read. The key names are NeMo-RL's where it has the setting."""

import codecs
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import field_validator

from tp.config.incomplete import known_values
from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.models.revisions import REVISION_PATTERN

Need = Literal["prompts", "conversations", "pairs"]
DroppedReasoning = Literal["earlier_turns", "all"]
_CONTROL = {"\a": "a", "\b": "b", "\f": "f", "\v": "v"}


def read_text(path: str, context: Context) -> str:
    """A small text file that a setting names."""
    from tp.data.text import open_text

    file = context.locate(path)
    if not file.is_file():
        raise InputError(f"there is no file {file}; check the path")
    with open_text(file) as text:
        return text.read()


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
    prompt_template: str | None = setting(
        None, "Text around the first user message, which takes the place of {}. {NAME} is that column."
    )
    prompt_file: str | None = setting(None, "A file with the prompt template.")
    system_prompt: str | None = setting(None, "The system prompt of rows that have none.")
    system_prompt_file: str | None = setting(None, "A file with the system prompt.")
    drop_reasoning: DroppedReasoning | None = setting(
        None, "Remove the reasoning of the replies before the last user message, or of all; null keeps it."
    )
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
        from tp.data.prompts import PromptTemplate

        values = known_values(self)
        for first, second in _ALTERNATIVES:
            if values.get(first) is not None and values.get(second) is not None:
                yield Finding(second, f"{first} is set too; keep one of them")
        for key in ("prompt_template", "system_prompt"):
            for letter in [letter for sign, letter in _CONTROL.items() if sign in (values.get(key) or "")][:1]:
                fix = "write it in single quotes, or double the backslash"
                yield Finding(key, f"holds a control character, which is \\{letter} inside double quotes; {fix}", True)
        prompt = values.get("input_key") or values.get("prompt_key")
        if prompt and prompt == values.get("output_key"):
            yield Finding("output_key", "is the prompt's column too, so the model would learn to repeat it", True)
        chosen, rejected = values.get("chosen_key") or "", values.get("rejected_key") or ""
        if chosen and chosen == rejected:
            yield Finding("rejected_key", "is chosen_key's column too, so no pair would teach anything; change one")
        elif "rejected" in chosen.lower() and "chosen" in rejected.lower():
            yield Finding("chosen_key", f"is {chosen}, and rejected_key is {rejected}; they look swapped", True)
        for key in ("prompt_template", "prompt_file", "system_prompt_file"):
            value = values.get(key)
            if value is None:
                continue
            try:
                text = read_text(value, context) if key.endswith("_file") else value
                if key.startswith("prompt"):
                    PromptTemplate.read(text)
            except InputError as error:
                yield Finding(key, str(error))


_ALTERNATIVES = (
    ("input_key", "prompt_key"),
    ("prompt_template", "prompt_file"),
    ("system_prompt", "system_prompt_file"),
)


class SourceConfig(ReadingConfig):
    data_path: str | None = setting(None, "A file, folder or glob. It wins over dataset_name.", often=True)
    dataset_name: str | None = setting(None, "A Hugging Face data set, such as openai/gsm8k.", often=True)
    subset: str | None = setting(None, "The data set's configuration, such as main.")
    split: str | None = setting(
        None,
        "The split of a hosted or saved data set; null is train, or validation under data.validation.",
    )
    revision: str | None = setting(
        None, "The branch, tag or commit of a hosted data set; null is main.", pattern=REVISION_PATTERN
    )
    weight: float | None = setting(None, "This source's share of a mix; null takes each row once.", gt=0)
    split_validation_size: float = setting(0, "Rows to cut off for validation: a share below 1, or a count.", ge=0)
    seed: int | None = setting(None, "The seed that chooses the held-out rows; see data.split_by.", ge=0)

    def completed(self, default: ReadingConfig, split: str) -> "SourceConfig":
        """This source with ``data.default`` filled in."""
        own = {key for key in ReadingConfig.model_fields if getattr(self, key) is not None}
        own |= {key for pair in _ALTERNATIVES if own.intersection(pair) for key in pair}
        rest = {key: getattr(default, key) for key in ReadingConfig.model_fields if key not in own}
        return self.model_copy(update=rest | {"split": self.split or split})

    def _blank_rows(self) -> int:
        """How many rows it makes up, with nothing in them, in place of reading any."""
        return 0

    def _task_of(self, row: Mapping[str, Any]) -> str:
        """It may raise `BadRow`."""
        return ""

    def _mixes_tasks(self) -> bool:
        return False

    def _identity(self) -> object:
        return self

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if not (self.data_path or self.dataset_name or self._blank_rows()):
            yield Finding("data_path", "no data is named; give a file here or with --train-data, or set dataset_name")
        if self.data_path and self.revision:
            yield Finding("revision", "is for a data set on Hugging Face, and data_path names files; remove it")
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            yield Finding("split_validation_size", "is neither a share below 1 nor a whole number of rows")


def held_out(key: str, source: SourceConfig, rows: int) -> int:
    size = source.split_validation_size
    count = int(size) if size >= 1 else max(1, round(size * rows))
    if count >= rows:
        raise InputError(f"data.{key}.split_validation_size leaves none of the {rows} row(s) to train on; lower it")
    return count
