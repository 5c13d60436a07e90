"""The options of the built-in rewards."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator

from tp.config.endpoint import Address, KeyVariable, api_key
from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.models import hub


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if "\b" in pattern:
        raise ValueError(r"holds a backspace, which is \b inside double quotes; use single quotes")
    return pattern


_Pattern = Annotated[str, AfterValidator(_compiles)]


class ExactMatchOptions(Section):
    pattern: _Pattern | None = setting(
        None, "Picks the answer out: the last match, or that match's first group; null takes the whole text."
    )
    ignore_case: bool = setting(False, "Treat upper and lower case alike.")
    ignore_punctuation: bool = setting(False, "Leave punctuation out of the comparison, except inside numbers.")


class FormatOptions(Section):
    pattern: _Pattern = setting(
        r"\A\s*<think>.*?</think>\s*(?!</?think>)\S.*", "A regular expression, in which a dot matches a line break too."
    )
    full_match: bool = setting(False, "The whole text must match, but for space at its ends, and not only a part.")


class LengthOptions(Section):
    target: int = setting(0, "A response up to this long gets 1.", ge=0)
    limit: int = setting(1024, "A response this long, or one that was cut, gets 0.", ge=1)
    unit: Literal["tokens", "words", "characters"] = setting("tokens", "What is counted.")

    def check(self, context: Context) -> Iterable[Finding]:
        if self.target > self.limit:
            yield Finding("target", f"is above the limit of {self.limit}; lower it, or raise limit")


class ModelOptions(Section):
    model_name: str = setting(
        ...,
        "The model id or folder of a sequence classifier with one output, such as an export of tp/rm.",
        min_length=1,
    )

    def check(self, context: Context) -> Iterable[Finding]:
        try:
            folder = hub.cached_folder(self.model_name, context)
        except InputError as error:
            yield Finding("model_name", str(error))
            return
        if folder and (folder / "tokenizer_config.json").is_file() and not hub.has_chat_template(folder):
            yield Finding("model_name", f"{self.model_name} has no chat template; save its tokenizer with one")

    def fetch(self, context: Context) -> None:
        hub.fetch_tokenizer(self.model_name, context)


class JudgeOptions(Section):
    base_url: Address = setting(..., "The endpoint, such as http://judge-node:8000/v1.")
    model: str = setting(..., "The judge's name at that endpoint.", min_length=1)
    rubric: str = setting(
        "Grade how correct and helpful the response is. If there is a reference answer, it must agree with that.",
        "What the judge is asked to grade.",
        min_length=1,
    )
    max_score: float = setting(10, "The judge grades from 0 to this, and the grade is divided by it.", gt=0)
    api_key_env: KeyVariable | None = setting(None, "The environment variable that holds the key; null sends none.")
    temperature: float | None = setting(
        0.0, "The judge's temperature; null is the endpoint's own. So is 0, for a model that refuses it.", ge=0
    )
    max_tokens: int | None = setting(
        None, "Most tokens in the judge's reply, with its reasoning; null is the endpoint's own.", ge=1
    )
    reasoning_effort: str | None = setting(
        None, "How long a reasoning model thinks, such as low or high; null is the endpoint's own.", min_length=1
    )
    retries: int = setting(3, "Further tries when the endpoint is busy or out of reach.", ge=0)

    def check(self, context: Context) -> Iterable[Finding]:
        if not api_key(self.api_key_env):
            yield Finding("api_key_env", f"{self.api_key_env} is not set here; export it before you submit", True)
