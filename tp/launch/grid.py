"""The variants of a sweep, from ``-g KEY=VALUES``. Values stay text, as if typed after ``-s``."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tp.errors import InputError, suggest

MOST_VARIANTS = 10_000
_RANGES = ("uniform", "loguniform", "randint")


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    def draw(self, source: random.Random) -> str:
        if self.kind == "randint":
            return str(source.randint(int(self.low), int(self.high)))
        if self.kind == "uniform":
            value = source.uniform(self.low, self.high)
        else:
            value = math.exp(source.uniform(math.log(self.low), math.log(self.high)))
        short = float(f"{value:.4g}")
        fits = self.low <= short <= self.high and self.high - self.low > abs(value) / 10
        return repr(short if fits else value)


def variants(specs: Sequence[str], draws: int | None = None, seed: int = 0) -> list[dict[str, str]]:
    """Every combination or, given ``draws``, that many random ones, none twice."""
    axes: dict[str, list[str] | Range] = {}
    for spec in specs:
        key, values = _axis(spec)
        if key in axes:
            raise InputError(f"-g {key} is given twice; put all its values in one -g, with commas between")
        axes[key] = values
    lists = {key: values for key, values in axes.items() if isinstance(values, list)}
    count = draws or math.prod(map(len, lists.values()))
    if draws is None and (ranged := axes.keys() - lists.keys()):
        raise InputError(f"-g {min(ranged)} is a range to draw from; add --random N, or list its values")
    if count > MOST_VARIANTS:
        raise InputError(f"that is {count} runs, and a sweep has at most {MOST_VARIANTS}; draw fewer with --random N")
    if draws is None:
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*lists.values())]
    source = random.Random(seed)
    drawn = dict[tuple[str, ...], None]()
    for _ in range(50 * draws + 1000):
        drawn[tuple(source.choice(axis) if isinstance(axis, list) else axis.draw(source) for axis in axes.values())] = (
            None
        )
        if len(drawn) == draws:
            return [dict(zip(axes, values, strict=True)) for values in drawn]
    raise InputError(f"--random {draws}: there are only {len(drawn)} different variants; ask for fewer, or add values")


def _axis(spec: str) -> tuple[str, list[str] | Range]:
    key, equals, text = (part.strip() for part in spec.partition("="))
    if not (key and equals and text):
        raise InputError(f"-g {spec!r}: write KEY=V1,V2 or KEY=loguniform(LOW,HIGH)")
    values = _split(text, spec)
    if len(values) == 1 and (call := re.fullmatch(r"(\w+)\((.*)\)", text)):
        return key, _range(call[1], call[2], spec)
    if "" in values:
        raise InputError(f'-g {spec!r} has an empty value; remove the stray comma, or write "" for empty text')
    if twice := [value for index, value in enumerate(values) if value in values[:index]]:
        raise InputError(f"-g {spec!r} has {twice[0]} twice; remove one, or sweep the seed to repeat a run")
    return key, values


def _range(kind: str, bounds: str, spec: str) -> Range:
    if kind not in _RANGES:
        raise InputError(f"-g {spec!r}: unknown range {kind}; {suggest(kind, _RANGES)}")
    try:
        low, high = map(int if kind == "randint" else float, bounds.split(","))
        if low < high and math.isfinite(high - low) and (low > 0 or kind != "loguniform"):
            return Range(kind, low, high)
    except (ValueError, OverflowError):
        pass
    numbers = {"randint": "whole numbers", "loguniform": "positive numbers"}.get(kind, "numbers")
    raise InputError(f"-g {spec!r}: {kind} takes two {numbers}, the lower first")


def _split(text: str, spec: str) -> list[str]:
    """At the commas outside brackets and quotes, so that ``[0.9,0.95],[0.9,0.99]`` is two values."""
    values = [""]
    depth = 0
    for token in re.findall(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise InputError(f"-g {spec!r} has a bracket that is not closed; close it, or put the value in quotes")
    return [value.strip() for value in values]
