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
    "ω": "ohm",
    "am": "",
    "pm": "",
}
_SYMBOLS = {name: symbol for symbol, names in _SPELLINGS.items() for name in (symbol, *names.split())}
_POWER = r"\^\{?\s*-?\d\s*\}?"
# 2mg is a mass times gravity, and 2 mg a dose.
_SHORT = "|".join([*(name for name in _SYMBOLS if len(name) == 2 and name != "mg"), r"(?<=\d )mg"])
_FUNCTIONS = "sqrt|sin|cos|tan|log|exp|and|inf|infinity"
_TYPESET = rf"(?:\\mu\s*)?\\(?:text\w*|mathrm|mbox)\s*\{{[^{{}}\d]*(?:{_POWER})?\}}|\\Omega"
_WRITTEN = rf"(?:{_SHORT}|[ap]\.m\.?|(?<=\s)(?!(?:{_FUNCTIONS})\b)[a-zA-Z]{{3,}})(?![a-zA-Z])|(?<=/)[hs]\b|m(?=/s)"
_AFTER_A_VALUE = r"(?:(?<=[\d})])|(?<=\\pi))\s*"
_FACTOR = rf"(?:{_TYPESET}|{_WRITTEN})(?:\s*(?:{_POWER}))?"
_AT_THE_END = re.compile(rf"{_AFTER_A_VALUE}({_FACTOR}(?:(?:[\s/·]|\\cdot)*{_FACTOR}){{0,3}})\s*\Z")
_PREFIXED = re.compile(r"[nμmkMGT](?:[WJVANCFΩm]|Hz|Pa|eV)")
"""The case tells milli from mega."""
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"(-?\d[\d.,]*)\s*(\\text\w*\{{)?\s*({'|'.join(_SCALES)})\b(\D*)")
_DEGREES = re.compile(r"\s*(?:\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°|\\degree)")
_CONSTANTS = ("i", "e")
"""Which some write upright, as if they were text."""


def split_scale(text: str) -> tuple[str, int | None]:
    """A number without its "million", and that word's power of ten."""
    if found := _SCALED.fullmatch(text):
        return found[1] + (found[2] or "") + found[4], _SCALES[found[3]]
    return text, None


def split_unit(text: str) -> tuple[str, str | None]:
    """The answer without its unit, and the unit's symbol. A word such as "apples" goes too, and has no symbol."""
    text, degrees = _DEGREES.subn("", text)
    found = _AT_THE_END.search(text, max(0, len(text) - 100))
    cased = found[1].replace(r"\Omega", "Ω").replace(r"\mu", "μ").replace(r"\cdot", "·") if found else ""
    cased = re.sub(r"\\[a-z]+|[{}.]", "", cased).strip()
    spelled = cased.lower()
    if not found or spelled in _CONSTANTS or spelled.startswith("or "):
        return text, "deg" if degrees else None
    if _PREFIXED.fullmatch(cased):
        return text[: found.start()], cased[0] + spelled[1:]
    if spelled in ("percent", "per cent"):
        return text[: found.start()] + r"\%", None
    return text[: found.start()], _symbol(spelled)


def _symbol(spelled: str) -> str | None:
    spelled = spelled.replace("mph", "mi/h")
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
