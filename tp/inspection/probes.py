"""Replies with which a reward is tried: a row's reference in the usual forms, and some that are wrong."""

import json
import re
from contextlib import suppress

from tp.data.example import Example
from tp.errors import InputError
from tp.extend.reward import Completion
from tp.inspection.samples import own_reply, prompt_text
from tp.rewards.references import accepted_answers

_FORMS = (
    "{}",
    "The answer is $\\boxed{{{}}}$.",
    "Let me see.\nAnswer: {}",
    "Let me see.\n#### {}",
    "<think>\nLet me see.\n</think>\n\n<answer>{}</answer>",
)
_WRONG = "-70707.3"
_MOST_OWN_FORMS = 4


def short_answer(row: Example) -> str | None:
    with suppress(InputError):
        return accepted_answers(Completion("", answer=row.answer))[0].rpartition("####")[2].strip()
    return None


def right_replies(row: Example) -> list[Completion]:
    """Also in each form that the prompt shows, such as ``FINAL:``, ``<result>`` or a JSON key."""
    answer = short_answer(row)
    if answer is None:
        return []
    prompt = prompt_text(row)
    labelled = [f"{label} {answer}" for label in re.findall(r"(?:[A-Z]\w* )?\w+:", prompt)]
    tagged = [f"<{tag}>{answer}</{tag}>" for tag in re.findall(r"</(\w+)>", prompt)]
    value = int(answer) if re.fullmatch(r"-?\d{1,18}", answer) else answer
    keyed = [json.dumps({key: value}) for key in re.findall(r'"(\w+)":', prompt)]
    own_forms = [*dict.fromkeys(tagged + keyed + labelled)][:_MOST_OWN_FORMS]
    texts = [own_reply(row) or answer, *(form.format(answer) for form in _FORMS), json.dumps({"answer": answer})]
    return [_completion(row, text) for text in dict.fromkeys(texts + own_forms)]


def wrong_replies(row: Example, options: str) -> list[Completion]:
    """They differ in all that a reward may look at: form, words, length and truncation."""
    texts = [
        "",
        _FORMS[1].format(_WRONG),
        _FORMS[-1].format(_WRONG),
        f"Because {options} {prompt_text(row)[-300:]} {_WRONG}",
    ]
    rambling = "Well, I am not sure; let me think again. " * 100
    return [*(_completion(row, text) for text in texts), _completion(row, rambling, truncated=True)]


def _completion(row: Example, text: str, truncated: bool = False) -> Completion:
    return Completion(text, row.prompt, row.answer, row.extra, tokens=-(-len(text) // 4), truncated=truncated)
