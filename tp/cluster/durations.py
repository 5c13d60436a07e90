"""Lengths of time, as Slurm and as people write them."""

import re

_UNITS = (86400, 3600, 60, 1)
_FORMS = (
    r"(?:(\d+)d)? ?(?:(\d+(?:\.\d+)?)h)? ?(?:(\d+)m(?:in)?)? ?(?:(\d+)s)?",
    r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?",
    r"()(\d+):(\d+):(\d+)",
    r"()()(\d+)(?::(\d+))?",
)


def parse_duration(text: str) -> int:
    """Seconds. As in Slurm, ``90`` is minutes and ``10:30`` is minutes and seconds."""
    for form in _FORMS:
        if match := re.fullmatch(form, text.strip().lower()):
            seconds = sum(float(count or 0) * unit for count, unit in zip(match.groups(), _UNITS, strict=True))
            if 1 <= seconds <= 365 * 86400:
                return round(seconds)
    raise ValueError(f"{text!r} is not a time between a second and a year; write 90m, 12h, 12:00:00 or 1-00:00:00")


def for_slurm(seconds: int) -> str:
    days = seconds // 86400
    clock = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{days}-{clock}" if days else clock


def in_words(seconds: float) -> str:
    """The two largest units: ``3h05m``."""
    whole = max(0, round(seconds))
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            return f"{whole // large}{names[0]}{whole % large // small:02}{names[1]}"
    return f"{whole}s"


def warning_lead(warning: int, limit: int | None) -> int:
    """How long before the time limit to start saving. A short job keeps most of its time for work."""
    return max(1, min(warning, limit // 4)) if limit else warning
