"""Values as the pages show them."""

import json
import re
from typing import Any


def unicode(value: Any) -> Any:
    """A completion may end in half a surrogate pair, which no response can encode."""
    if type(value) is not str or value.isascii():
        return value
    return value.encode(errors="backslashreplace").decode()


def setting_text(value: Any) -> str:
    """Never rounded, or two settings that differ could look alike."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number_text(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return setting_text(value)


def measured_text(value: Any) -> str:
    """Of a metric that was logged."""
    return "NaN" if value is None else number_text(value)


def log_text(text: str) -> str:
    """As a terminal would leave it: without escape codes, and a progress bar in its last state."""
    text = re.sub(r"\x1b(\[[0-9;?]*[A-Za-z]|\][^\x07\x1b\n]*(\x07|\x1b\\))", "", text)
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "", "\n".join(lines))


def metric_order(name: str) -> tuple[int, str]:
    """Training first, and speed last."""
    return {"train": 0, "val": 1, "eval": 2, "perf": 4}.get(name.partition("/")[0], 3), name
