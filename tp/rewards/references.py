"""A row's reference, which may list several answers that are accepted."""

from contextlib import suppress
from typing import Any

from tp.data.rows import BadRow, as_text, is_empty
from tp.data.turns import nested
from tp.errors import InputError
from tp.extend.reward import Completion

_ANSWER_KEYS = ("target", "answer", "answers", "ground_truth", "text", "value", "aliases")
"""Where a mapping holds answers, as in verl's, SQuAD's and TriviaQA's files."""


def accepted_answers(completion: Completion) -> list[str]:
    answer = completion.answer
    if answer is None or not answer.strip():
        raise InputError("the row has no answer; add a column answer, or name one with output_key")
    if answer.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            if listed := _listed(nested(answer, "the answer")):
                return listed
    return [answer]


def _listed(value: Any) -> list[str]:
    """Several numbers in brackets are one answer, such as an interval."""
    if isinstance(value, dict):
        members = [value[key] for key in _ANSWER_KEYS if not is_empty(value.get(key))]
        return [answer for member in members for answer in _listed(member) or [as_text(member)]]
    if isinstance(value, list) and (len(value) == 1 or any(isinstance(item, str) for item in value)):
        return [as_text(item) for item in value if not is_empty(item)]
    return []
