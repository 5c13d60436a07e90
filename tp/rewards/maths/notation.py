"""Other ways to write a number or a sign ▶ the one that math-verify reads rightly."""

import re
from collections.abc import Callable
from decimal import Decimal

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "0123456789-")
_FRACTIONS = str.maketrans({"½": " 1/2", "⅓": " 1/3", "⅔": " 2/3", "¼": " 1/4", "¾": " 3/4"})


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(f"0{whole}{fixed}")
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _scientific(match: re.Match[str]) -> str:
    return format(Decimal(f"{match[1]}e{match[2] or match[3]}"), "f")


def _mixed(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else match[0]


_RULES: dict[str, str | Callable[[re.Match[str]], str]] = {
    # Pandoc's rule for what is a formula, by which "$4 + $2" is not one. Any other dollar sign is money.
    r"(\$\$|\$ [^$\n]+ \$(?!\d)|\$[^\s$](?:[^$\n]*[^\s$])?\$(?![\d<]))|\\?\$|[€£¥]": lambda match: match[1] or "",
    # LaTeX's thousands separators, as in 10{,}000
    r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))": "",
    # LaTeX's spacing
    r"(?<!\\)\\[ ,;:!]|\\q?quad\b|~|\\displaystyle|\\(?:left|right)(?![a-z.])": " ",
    # 1 1/2
    r"(?<![\d.,/])(\d{1,9}) +(\d{1,3})/(\d{1,4})(?!\d|\.\d)": _mixed,
    # 10 000
    r"(?<![\d.,])\d{1,3}(?: \d{3})+(?!\d)": lambda match: "".join(match[0].split()),
    # 3e8
    r"\b(\d+(?:\.\d+)?)[eE]([+-]?\d{1,3})\b": _scientific,
    # 0.1\overline{6}
    r"(?<!\d)(\d{0,9})\.(\d{0,9})\\overline\s*\{(\d{1,20})\}": _repeating,
    # x²
    f"[{_SUPERSCRIPTS}]+": lambda match: f"^{{{match[0].translate(_LOWERED)}}}",
    # 3 x 10^8
    r"(?<![\d.,/^_])(\d+(?:\.\d+)?)(?: x |\s*×\s*)10\^(?:(-?\d{1,3})\b|\{(-?\d{1,3})\})": _scientific,
    # √2
    r"√\s*(\d+(?:\.\d+)?|[a-zA-Z]|\([^()]*\))": r"\\sqrt{\1}",
    # 12th
    r"(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?|(?<=1)st\b|(?<=2)nd\b|(?<=3)rd\b|(?<=\d)th\b": "",
    r"\\varnothing|∅": r"\\emptyset",
}


def in_plain_notation(text: str) -> str:
    text = text.translate(_FRACTIONS)
    for pattern, replacement in _RULES.items():
        text = re.sub(pattern, replacement, text)
    return text
