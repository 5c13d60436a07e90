"""Whether two answers are the same. It is stricter than math-verify where that would pay a wrong one."""

import re
from collections.abc import Iterator
from typing import Any

from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy import Expr, FiniteSet, Float, MatrixBase

from tp.rewards.maths.answer import Answer, formula

_WORDS = re.compile(r"no|[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*")
_NOT_ARITHMETIC = [
    re.compile(r"\d\d?:[0-5]\d"),  # a time
    re.compile(r"\d+(?: ?- ?\d+)+|\d+/\d+/\d+"),  # a date or a range
    re.compile(r"[IVXLC]{2,}"),
    re.compile(r"(?:\d+ ?\\text\{(?! ?(?:and|or)\b)[a-z ]+\} ?)+\d+"),  # 5 feet 6 inches
]
_DIRECTION = re.compile(r"\b(?:north|south|east|west|upward|downward|(?:counter|anti)?-?clockwise)", re.IGNORECASE)
_CAPITAL = re.compile(r"(?<!\\)[A-Z]")
_MARKUP = re.compile(r"\\(?:text\w*|math\w+)|[{}$*.]")
_NUMBER = r"\d[\d.]*"
_UNWORKED = re.compile(rf"[(\s-]*{_NUMBER}(?:(?:[-+*×÷·()\s]|\\times|\\cdot|\\div)+{_NUMBER})+[)\s]*")
_NUMBER_OR_LIST = re.compile(r"-?[1-9]\d{0,2}(?:,[1-9]\d\d)+")
_SMALL = 0.01
"""math-verify rounds to six decimals. Under this size, that leaves fewer than five digits."""
_TOLERANCE = 1e-4
_FLOAT_ERROR = 1e-14
_ANY_VALUE = 1.37
"""For a variable, to see the size of a formula."""


def same_answer(expected: Answer, given: Answer) -> bool:
    if expected.choice and given.choice:
        both_have_values = expected.text != expected.choice and given.text != given.choice
        return expected.choice == given.choice and (not both_have_values or _same_value(expected, given))
    if expected.choice and expected.choice == given.text:
        return True
    return _same_value(expected, given)


def _same_value(expected: Answer, given: Answer) -> bool:
    for ours, theirs in zip(_qualifiers(expected), _qualifiers(given), strict=True):
        if ours and theirs and ours != theirs:
            return False
    if any(form.fullmatch(expected.text) and form.fullmatch(given.text) for form in _NOT_ARITHMETIC):
        return _parts(expected.text) == _parts(given.text)
    if expected.scale != given.scale and _equal(_in_full(expected), _in_full(given)):
        return True
    words = _plain(expected.text)
    if _WORDS.fullmatch(words) or _plain(given.text) == "no":  # as products of letters, "Paris" would equal "pairs"
        return words in [_plain(one) for one in (given.text, *given.parsed) if isinstance(one, str)]
    if _squeezed(expected.whole) == _squeezed(given.whole) and not _is_unworked(given):
        return True
    # 12 + 13 equals 25, but a model that is paid for saying so learns to repeat the question.
    if _is_unworked(given) and not _is_unworked(expected):
        return False
    return _equal(_reading(expected, given), _reading(given, expected))


def _qualifiers(answer: Answer) -> tuple[object, ...]:
    """Either side may leave one out."""
    directions = _DIRECTION.findall(answer.whole.lower()) if answer.is_formula else []
    return answer.unit, answer.base, answer.scale, directions


def _parts(text: str) -> list[str]:
    return re.findall(r"0*(\d+|[A-Z])", text)


def _in_full(answer: Answer) -> list[Any]:
    return formula(rf"{answer.text.replace(',', '')} \times 10^{{{answer.scale}}}") if answer.scale else answer.parsed


def _reading(answer: Answer, other: Answer) -> list[Any]:
    """``100,200`` is a list where the other answer is one."""
    if _NUMBER_OR_LIST.fullmatch(answer.text) and "," in other.text and not _NUMBER_OR_LIST.fullmatch(other.text):
        return formula(answer.text.replace(",", ", "))
    return answer.parsed


def _equal(expected: list[Any], given: list[Any]) -> bool:
    if expected and given and _are_one_decimal(expected[0], given[0]):
        return True
    if not verify(expected, given, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    if _differ_in_case(expected[-1], given[-1]):
        return False
    ours, theirs = list(_values(expected[0])), list(_values(given[0]))
    if len(ours) == len(theirs):
        return all(map(_agree, ours, theirs))
    return _all_among(ours, theirs) and _all_among(theirs, ours)


def _differ_in_case(first: str, second: str) -> bool:
    """math-verify reads M as m, so that M/m is 1."""
    if not _CAPITAL.search(first + second):
        return False
    keeping = ConversionConfig(lowercase_symbols=False)
    try:
        ours, theirs = (
            latex2sympy(one, normalization_config=None, conversion_config=keeping) for one in (first, second)
        )
    except Exception:  # the library raises a bare Exception
        return False
    return not verify(ours, theirs, allow_set_relation_comp=True, timeout_seconds=None)


def _are_one_decimal(first: Any, second: Any) -> bool:
    """Rounding to six decimals cannot show that of 6.02e23, which has no exact binary form."""
    numbers = [one for one in (first, second) if isinstance(one, Expr) and one.is_number]
    if len(numbers) < 2 or not any(one.has(Float) for one in numbers):
        return False
    ours, theirs = (one.doit().evalf(30) for one in numbers)
    return bool(ours.is_finite and theirs.is_finite and abs(ours - theirs) <= _FLOAT_ERROR * abs(ours))


def _all_among(values: list[Expr], others: list[Expr]) -> bool:
    return all(abs(value) >= _SMALL or any(_agree(value, other) for other in others) for value in values if value)


def _agree(first: Expr, second: Expr) -> bool:
    size = max(abs(first), abs(second))
    return bool(size >= _SMALL or abs(first - second) <= _TOLERANCE * size)


def _values(expression: Any) -> Iterator[Expr]:
    """The size of each formula in a tuple, a set, a matrix or a relation."""
    if isinstance(expression, MatrixBase):
        yield from (value for entry in expression.flat() for value in _values(entry))
    elif isinstance(expression, Expr):
        value = expression.doit().subs(dict.fromkeys(expression.free_symbols, _ANY_VALUE)).evalf(30)
        if value.is_number and value.is_finite:
            yield value
    elif not isinstance(expression, str):
        values = [value for part in expression.args for value in _values(part)]
        yield from sorted(values, key=lambda one: one.as_real_imag()) if isinstance(expression, FiniteSet) else values


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).casefold().split())


def _squeezed(text: str) -> str:
    """With no space but that between digits: 1 1/2 is not 11/2."""
    text = re.sub(r"\\(?:text\w*|mathrm|mbox)\s*\{([^{}]*)\}", r"\1", text)
    return re.sub(r"(?<![\d ]) +| +(?![\d ])", "", text)


def _is_unworked(answer: Answer) -> bool:
    sources = [answer.text] if answer.is_formula else [one for one in answer.parsed if isinstance(one, str)]
    return any(_UNWORKED.fullmatch(re.sub(r"(?<=\d),(?=\d{3}\b)", "", source)) for source in sources)
