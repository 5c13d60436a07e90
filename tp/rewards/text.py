"""Rewards that look at the text alone."""

import re
import unicodedata

from tp.data.thinking import after_thinking
from tp.errors import InputError
from tp.extend.reward import Completion
from tp.rewards.references import accepted_answers


def exact_match(completion: Completion, *, pattern: str | None, ignore_case: bool, ignore_punctuation: bool) -> bool:
    def plain(text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        if ignore_punctuation:  # -1.5 is not 15
            text = re.sub(r"(-?\d*\.?\d+(?:[./:]\d+)*)|[^\w\s]", lambda match: match[1] or "", text)
        return " ".join((text.casefold() if ignore_case else text).split())

    # A list may also be what the model is to write.
    references = [*accepted_answers(completion), str(completion.answer)]
    text = after_thinking(completion.text)
    if completion.answer in ("true", "false"):  # a column of JSON's booleans
        references.append(str(completion.answer).title())
    if pattern is None:
        return plain(text) in map(plain, references)
    given = last_match(pattern, text)
    # A reference may be a whole solution in the same form, or the bare answer.
    return given is not None and plain(given) in (plain(last_match(pattern, one) or one) for one in references)


def last_match(pattern: str, text: str) -> str | None:
    matches = list(re.finditer(pattern, text, re.DOTALL))
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])


def format_matches(completion: Completion, *, pattern: str, full_match: bool) -> bool:
    if full_match:
        return bool(re.fullmatch(pattern, completion.text.strip(), re.DOTALL))
    return bool(re.search(pattern, completion.text, re.DOTALL))


def length(completion: Completion, *, target: int, limit: int, unit: str) -> float:
    size = {"tokens": completion.tokens, "words": len(completion.text.split()), "characters": len(completion.text)}[
        unit
    ]
    if size is None:
        raise InputError("tokens cannot be counted without a tokenizer; give --model, or the option unit=words")
    if completion.truncated:
        return 0.0
    return 1.0 if size <= target else max(0, limit - size) / max(1, limit - target)
