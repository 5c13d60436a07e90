"""The math reward. math-verify finds and compares the answers; this file shows it where the answer is."""

import logging
import re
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

# GSM8K's last line, and the tags that many prompts ask for. A Markdown heading is followed by more lines.
_MARKED = re.compile(r"####[ \t]*([^\n#]+?)\s*\Z|<answer>((?:(?!<answer>).)*?)</answer>(?!.*<answer>)", re.DOTALL)
_PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}\b(?![({}])|\n|\$.+\$|\\[(\[]|\\boxed")


def math(completion: Completion) -> bool:
    expected = _reference(reference(completion))
    return bool(verify(expected, _answer(after_thinking(completion.text)), timeout_seconds=None))


@lru_cache(256)
def _reference(text: str) -> list[Any]:
    """A reference that is a word, such as a name, is compared with a boxed word."""
    if not (expected := _answer(text) or parse(f"\\boxed{{{text}}}", parsing_timeout=None)):
        raise InputError(f"the reference {text[:60]!r} has no answer that math-verify can read")
    return expected


def _answer(text: str) -> list[Any]:
    if marked := _MARKED.search(text):
        text = marked[1] or marked[2]
    text = text.strip()
    # math-verify takes a bare formula for prose, and would find the 2 in 2\sqrt{3}.
    formula = (
        [] if _PROSE.search(text) else parse(f"${text.rstrip('.')}$", parsing_timeout=None, fallback_mode="no_fallback")
    )
    return list(formula or parse(text, parsing_timeout=None))


# The first call builds the grammar. That belongs to loading, and not to the first answer's time limit.
verify(_answer(r"\frac{1}{2}"), _answer("So it is $x = 0.5$."), timeout_seconds=None)
