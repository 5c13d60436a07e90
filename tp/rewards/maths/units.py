"""The unit at the end of an answer. A bare single letter is a variable, and never a unit."""

import re

_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "",
    "month": "",
    "year": "yr",
    "deg": "degree",
    "rad": "radian",
    "dollar": "usd",
    "cent": "",
    "j": "joule",
    "kj": "kilojoule",
    "w": "watt",
    "kw": "kilowatt",
    "n": "newton",
    "v": "volt",
    "hz": "hertz",
    "khz": "",
    "pa": "pascal",
    "kpa": "",
    "mol": "mole",
    "am": "",
    "pm": "",
}
_SYMBOLS = {name: symbol for symbol, names in _SPELLINGS.items() for name in (symbol, *names.split())}
_POWER = r"\^\{?\s*-?\d\s*\}?|[²³]"
_SHORT = "|".join(name for name in _SYMBOLS if len(name) == 2)
_FUNCTIONS = "sqrt|sin|cos|tan|log|exp|and|inf|infinity"
_TYPESET = rf"\\(?:text\w*|mathrm|mbox)\s*\{{[^{{}}\d]*(?:{_POWER})?\}}"
_WRITTEN = rf"(?:{_SHORT}|[ap]\.m\.?|(?<=\s)(?!(?:{_FUNCTIONS})\b)[a-zA-Z]{{3,}})(?![a-zA-Z])|(?<=/)[hs]\b|m(?=/s)"
_AFTER_A_VALUE = r"(?:(?<=[\d})])|(?<=\\pi))\s*"
_AT_THE_END = re.compile(rf"{_AFTER_A_VALUE}((?:(?:{_TYPESET}|{_WRITTEN})(?:\s*(?:{_POWER}))?[\s/]*){{1,4}})\Z")
_DEGREES = re.compile(r"\s*(?:\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°|\\degree)")
_CONSTANTS = ("i", "e")
"""Which some write upright, as if they were text."""


def split_unit(text: str) -> tuple[str, str | None]:
    """The answer without its unit, and the unit's symbol. A word such as "apples" goes too, and has no symbol."""
    text, degrees = _DEGREES.subn("", text)
    found = _AT_THE_END.search(text, max(0, len(text) - 100))
    spelled = re.sub(r"\\[a-z]+|[{}.]", "", found[1]).strip().lower() if found else ""
    if not found or spelled in _CONSTANTS:
        return text, "deg" if degrees else None
    if spelled in ("percent", "per cent"):
        return text[: found.start()] + r"\%", None
    return text[: found.start()], _symbol(spelled)


def _symbol(spelled: str) -> str | None:
    spelled = spelled.replace("²", "^2").replace("³", "^3").replace("mph", "mi/h")
    spelled = re.sub(r"\b(?:square|sq) (\w+)|(\w+) squared", r"\1\2^2", spelled)
    spelled = re.sub(r"\bcubic (\w+)|(\w+) cubed", r"\1\2^3", spelled)
    symbols = []
    for part in re.split(r"/| per ", spelled):
        name, caret, power = (piece.strip() for piece in part.partition("^"))
        symbol = _SYMBOLS.get(name) or _SYMBOLS.get(name.removesuffix("s"))
        if symbol is None:
            return None
        symbols.append(symbol + caret + power)
    return "/".join(symbols)
