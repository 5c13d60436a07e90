"""A reward that costs nothing and differs between texts, so that neither side can skip a group."""

from zlib import crc32


def of_text(text: str) -> float:
    return crc32(text.encode()) / 2**32


def reward(completion) -> float:
    return of_text(completion.text)
