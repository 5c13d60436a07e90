"""What the name of a GRES or of a node's feature tells about a GPU."""

import re

_MEMORY_GIB = {"h200": 140, "h100": 80, "b200": 180, "l40s": 48, "a40": 48}
_OF_SEVERAL_SIZES = {"a100", "v100", "gh200", "gb200"}
_MIG = re.compile(r"(?<![a-z0-9])(?:[1-7]g(?:[._-]?(\d+)gb)?|mig)(?![a-z0-9])")


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())


def names_a_card(name: str) -> bool:
    return any(word in _MEMORY_GIB or word in _OF_SEVERAL_SIZES for word in _words(name))


def is_mig(name: str) -> bool:
    return bool(_MIG.search(name.lower()))


def has_arm_host(name: str) -> bool:
    return not {"gh200", "gb200"}.isdisjoint(_words(name))


def card_memory_gib(name: str) -> int | None:
    """None where the name fits cards of several sizes."""
    if is_mig(name):  # nvidia_h100_80gb_hbm3_3g.40gb is a slice of 40 GiB
        return next((int(size) for size in _MIG.findall(name.lower()) if size), None)
    words = _words(name)
    stated = re.search(r"(\d\d+)gb?\b", " ".join(words))
    if not stated:
        return next(filter(None, map(_MEMORY_GIB.get, words)), None)
    size = int(stated[1])
    if "gh200" in words and size in (120, 240, 480):  # that is the memory of its Grace CPU
        return 96
    return size
