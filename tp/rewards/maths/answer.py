"""An answer, taken apart: its value, and the choice, unit or base that goes with it."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tp.errors import InputError
from tp.rewards.maths.locating import bare, final_answer, is_formula
from tp.rewards.maths.notation import in_plain_notation
from tp.rewards.maths.units import split_scale, split_unit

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
    """Without the choice, the unit, the base and the scale."""
    is_formula: bool
    """Otherwise it is prose, with the answer somewhere in it."""
    choice: str | None = None
    unit: str | None = None
    base: str | None = None
    scale: int | None = None
    """The power of ten of a word such as "million"."""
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
    is_money = text.startswith(r"\$")
    text = bare(in_plain_notation(text))
    choice, whole = _split_choice(text)
    if based := _BASE.fullmatch(_STYLED.sub(r"\1", whole)):
        return Answer(based[1], True, choice, base=based[2], whole=whole)
    value, scale = split_scale(whole)
    value, unit = split_unit(value)
    value = bare(value)
    unit = unit or ("dollar" if is_money else None)
    if boxed or is_formula(value):
        return Answer(" ".join(value.split()) or text, True, choice, unit, scale=scale, whole=whole)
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
