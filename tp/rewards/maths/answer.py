"""An answer, taken apart: its value, and the choice, unit or base that goes with it."""

import logging
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from tp.errors import InputError
from tp.rewards.maths.locating import bare, final_answer, is_formula
from tp.rewards.maths.units import split_unit

try:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse
except ImportError:
    raise InputError("it needs math-verify; run: pip install 'tp-slurm[train]'") from None

# Its own alarms are off, which it warns of: they cannot stop a computation inside C, and they make a timeout look
# like a wrong answer. The pool kills this process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its own removal of units takes the m from 3m, and the t from 4t.
_KEEPING_UNITS = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True)
_AS_FORMULA = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_KEEPING_UNITS)]

_PLAIN_SIGNS = str.maketrans("０１２３４５６７８９．，（）−\u00a0\u202f", "0123456789.,()-  ")
_LATEX_SIGNS = {"π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "·": r"\cdot ", "≤": r"\le ", "≥": r"\ge "}
# Pandoc's rule for what is a formula, by which "$4 + $2" is not one. Any other dollar sign is money.
_DOLLARS = re.compile(r"(\$\$|\$ [^$\n]+ \$(?!\d)|\$[^\s$](?:[^$\n]*[^\s$])?\$(?![\d<]))|\\?\$|[€£¥]")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))")
_LATEX_SPACE = re.compile(r"(?<!\\)\\[ ,;:!]|\\q?quad\b|~|\\displaystyle|\\(?:left|right)(?![a-z.])")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?!\d)")
_EXPONENT = re.compile(r"\b(\d+(?:\.\d+)?)[eE]([+-]?\d{1,3})\b")
_STYLED = re.compile(r"\\(?:text\w*|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)\}")
_CHOICE = re.compile(r"(?:(?:[Oo]ption|[Cc]hoice) )?(?:\(\s*([A-J])\s*\)|([A-J])(?:[.:)](?=\s|$)|$))[.:]?\s*(.*)")
_OTHER_CHOICE = re.compile(r"\([A-J]\)|^(?:or|and|[,+*/=-] ?[A-J(])")
_BASE = re.compile(r"(-?[\dA-F.]*\d[\dA-F]*)\s*_\s*\{?\s*\(?(\d+)\)?\s*\}?")
_CONJUNCTION = re.compile(r"\s*,?\s*(?:\\text\{\s*(?:and|or)\s*\}|\b(?:and|or)\b)\s*")
_INEQUALITY = re.compile(r"[<>]|\\[lg]eq?\b")
_BRACKETED = re.compile(r"(?:[(\[]|\\\{).*(?:[)\]]|\\\})")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")


@dataclass(frozen=True)
class Answer:
    text: str
    """Without the choice, the unit and the base."""
    is_formula: bool
    """Otherwise it is prose, with the answer somewhere in it."""
    choice: str | None = None
    unit: str | None = None
    base: str | None = None
    whole: str = ""
    """With the unit, which may also be meant as variables."""

    @cached_property
    def parsed(self) -> list[Any]:
        """As math-verify gives it: the expression, if it could be read, and then its source."""
        if not self.is_formula:
            return list(parse(self.text, parsing_timeout=None))
        return formula(_with_plain_commas(self.text))


def read_answer(reply: str) -> Answer:
    text, boxed = final_answer(reply.translate(_PLAIN_SIGNS))
    text = _DOLLARS.sub(lambda match: match[1] or "", text)
    text = _LATEX_SPACE.sub(" ", _LATEX_THOUSANDS.sub("", text))
    text = _SPACED_THOUSANDS.sub(lambda match: "".join(match[0].split()), text)
    text = bare(_EXPONENT.sub(lambda match: format(Decimal(match[0]), "f"), text))
    choice, whole = _split_choice(text)
    if based := _BASE.fullmatch(_STYLED.sub(r"\1", whole)):
        return Answer(based[1], True, choice, base=based[2], whole=whole)
    value, unit = split_unit(whole)
    value = bare(value)
    if boxed or is_formula(value):
        return Answer(" ".join(value.split()) or text, True, choice, unit, whole=whole)
    return Answer(whole, False, choice, whole=whole)


def formula(text: str) -> list[Any]:
    for sign, command in _LATEX_SIGNS.items():
        text = text.replace(sign, command)
    return list(parse(f"\\boxed{{{text}}}", _AS_FORMULA, parsing_timeout=None))


def _split_choice(text: str) -> tuple[str | None, str]:
    """``(C) 12`` is the choice C, with the value 12."""
    found = _CHOICE.fullmatch(_STYLED.sub(r"\1", text, count=1).replace("**", "").strip())
    if not found or _OTHER_CHOICE.search(found[3]):
        return None, text
    letter = found[1] or found[2]
    return letter, bare(found[3]) or letter


def _with_plain_commas(text: str) -> str:
    """Every comma that is left parts the items of a list. In brackets, none stands for thousands."""
    if not _INEQUALITY.search(text):
        text = _CONJUNCTION.sub(", ", text)
    if ", " in text or not _BRACKETED.fullmatch(text):
        text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    return re.sub(r"\s*,\s*", ", ", text)
