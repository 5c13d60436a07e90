"""Where a reply's thinking ends, in the forms that the model families write."""

import re

_TAGS = (("<think>", "</think>"), ("<|channel>", "<channel|>"))
"""The usual ones, and Gemma 4's."""
_CHANNEL = "<|channel|>"
_FINAL = re.compile(r"<\|channel\|>final\b.*?<\|message\|>", re.DOTALL)
_ANALYSIS = re.compile(r"<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL)


def after_thinking(text: str) -> str:
    """What the model says once it has thought. While it is still thinking, it has said nothing."""
    if has_channels(text):
        *before, final = _FINAL.split(text)
        return final.partition("<|end|>")[0] if before else ""
    for opening, closing in _TAGS:
        text = text.rpartition(closing)[2].partition(opening)[0]
    return text


def has_channels(text: str) -> bool:
    """Whether it is in gpt-oss's form, which thinks in one channel and answers in another."""
    return text.lstrip().startswith(_CHANNEL)


def analysis(text: str) -> str:
    """The thinking in a text that `has_channels`."""
    return "\n".join(_ANALYSIS.findall(text))
