"""The math reward. math-verify finds and compares the answers; this file shows it where the answer is."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from tp.errors import InputError
from tp.extend.reward import Completion
from tp.rewards.text import after_thinking, reference

try:
    from math_verify import parse, verify
except ImportError:
    raise InputError("it needs math-verify; run: pip install 'tp-slurm[train]'") from None

# Its own alarms are off, which it warns of: they cannot stop a computation inside C, and they make a timeout look
# like a wrong answer. The pool kills this process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# GSM8K's last line, and the tags that many prompts ask for.
_MARKED = re.compile(r"####[ \t]*([^\w\s#]*\d[^\n#]*?)\s*\Z|<answer>((?:(?!<answer>).)*?)</answer>(?!.*<answer>)", re.S)
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])([a-zA-Z]{3,}\b(?![({}])|[a-zA-Z]{2} \w)|\d\s+\d|[a-zA-Z]: |=.*!$|\n|\$|\\[(\[]|\\boxed"
)
# Pandoc's rule for what is a formula, by which "$4 + $2" is not one. Any other dollar sign is money.
_DOLLARS = re.compile(r"(\\\$|\$\$|\$ [^$\n]+ \$(?!\d)|\$[^\s$](?:[^$\n]*[^\s$])?\$(?![\d<]))|\$")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:[ \u00a0\u202f]\d{3})+(?!\d)")
_EXPONENT = re.compile(r"\b(\d+(?:\.\d+)?)[eE]([+-]?\d{1,3})\b")
_UNWORKED = re.compile(r"[(\s-]*\d[\d.,]*(?:(?:[-+*×÷·()\s]|\\times|\\cdot|\\div)+\d[\d.,]*)+[)\s]*")
_WIDE = str.maketrans("０１２３４５６７８９．", "0123456789.")
_WORDS = re.compile(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*")
_TEXT_COMMAND = re.compile(r"\\(?:boxed|text\w*|math\w+)|[{}$*.]")


def math(completion: Completion) -> bool:
    text = after_thinking(completion.text)
    expected = reference(completion)
    given = _answer(text)
    if _WORDS.fullmatch(words := _plain(expected)):  # as products of letters, "Paris" and "pairs" would be equal
        return words in [_plain(one) for one in (_marked(text), *given) if isinstance(one, str)]
    # 12 + 13 equals 25, but a model that is paid for saying so learns to repeat the question.
    if _unworked(given) and not _unworked(_reference(expected)):
        return False
    return bool(verify(_reference(expected), given, timeout_seconds=None))


def _plain(text: str) -> str:
    return _TEXT_COMMAND.sub("", text).strip().casefold()


def _unworked(answer: list[Any]) -> bool:
    return any(isinstance(source, str) and _UNWORKED.fullmatch(source) for source in answer)


def _marked(text: str) -> str:
    return ((marked[1] or marked[2]) if (marked := _MARKED.search(text)) else text).strip()


@lru_cache(256)
def _reference(text: str) -> list[Any]:
    expected = _answer(text) or parse(f"\\boxed{{{text}}}", parsing_timeout=None)
    if not expected:
        raise InputError(f"the reference {text[:60]!r} has no answer that math-verify can read")
    return list(expected)


def _answer(text: str) -> list[Any]:
    """The final answer as math-verify gives it: the expression, if it could be read, and then its source."""
    text = _DOLLARS.sub(lambda match: match[1] or "", _marked(text).translate(_WIDE))
    text = _SPACED_THOUSANDS.sub(lambda match: "".join(match[0].split()), text)
    text = _EXPONENT.sub(lambda match: format(Decimal(match[0]), "f"), text)
    # math-verify takes a bare formula for prose, and would find the 2 in 2\sqrt{3}.
    formula = [] if _PROSE.search(text) else parse(f"${text.rstrip('.')}$", parsing_timeout=None)
    return list(formula if len(formula) > 1 else parse(text, parsing_timeout=None))


# The first call builds the grammar. That belongs to loading, and not to the first answer's time limit.
verify(_answer(r"\frac{1}{2}"), _answer("So it is $x = 0.5$."), timeout_seconds=None)
