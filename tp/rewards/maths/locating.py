"""Where in a reply, or in a worked solution, the final answer stands."""

import re

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>(?!.*<answer>)", re.DOTALL)
_GSM8K_LINE = re.compile(r"####[ \t]*([^\w\s#]*\d[^\n#]*?)\s*\Z")
_LABEL = re.compile(
    r"(?:\banswers?\b[*_ ]*(?:(?:is|are)\b[*_ ]*[:：]?|[:：=])|\b(?:correct|best) (?:option|choice) is\b:?|"
    r"^#+ *(?:final )?answer *$|^####|答案(?:是|为)?[:：]?)",
    re.IGNORECASE | re.MULTILINE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LETTER = re.compile(r"\(?[A-J]\)?")
_AFTER_A_UNIT = r" [a-z]{3,}(?=,? (?:in|over|for|after|from|during|with) |, [a-z]+ed )"
_EXPLAINED = re.compile(rf"(\\?\$?-?\d[\d,.]*%?(?:(?=,? (?:because|since|after) )|{_AFTER_A_UNIT}))")
"""The start of "72 clips in 2 months"."""
_EMPHASISED = re.compile(r"[^*]+\*\*(\\?\$?-?\d[^*:]*)\*\*[^*]*")
_BRACE = re.compile(r"\\.|[{}]")
# What may stand between two boxes that are one answer.
_JOINT = re.compile(r"(?:[\s$,;]|\\[()\[\], ;]|\\q?quad|\\text\{[\s,]*(?:and|or)\s*\}|\b(?:and|or)\b|\w(?:_\w)?\s*=)*")
_DELIMITERS = (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("**", "**"), ("`", "`"))
_PROSE = re.compile(r"(?<![\\a-zA-Z{])([a-zA-Z]{3,}\b(?![({}])|[a-zA-Z]{2} \w)|[a-zA-Z]: |=.*!$|\n|\$|\\[(\[]")
_TEXT_GROUP = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end)\s*\{[^{}]*\}|\\[$a-zA-Z]+|\\\\|\b(?:and|or)\b")


def final_answer(text: str) -> tuple[str, bool]:
    """The part of the text that holds the answer, and whether that is a box's content."""
    if marked := _GSM8K_LINE.search(text) or _TAGGED.search(text):
        text = marked[1]
    boxed, after_boxes = _last_boxes(text)
    labelled = _after_last_label(after_boxes)
    if boxed is None:
        return _stated(labelled) or _emphasised(text) or bare(text), False
    if labelled and is_formula(labelled):
        return labelled, False
    return bare(boxed), True


def _stated(line: str) -> str:
    """Without what only explains it."""
    found = None if re.search(r"\b(?:or|not|but|and)\b|=", line) else _EXPLAINED.match(line)
    return found[1] if found else _emphasised(line) or line


def _emphasised(text: str) -> str:
    """The one number that the last line has in bold."""
    found = _EMPHASISED.fullmatch(text.strip().rpartition("\n")[2])
    return bare(found[1]) if found else ""


def is_formula(text: str) -> bool:
    return not _PROSE.search(_TEXT_GROUP.sub(" ", text))


def bare(text: str) -> str:
    """Without a full stop, and without the signs that set a whole formula apart."""
    while True:
        before = text
        text = text.strip().removesuffix("。")
        if not text.endswith((r"\right.", "..")):
            text = text.removesuffix(".")
        for opening, closing in _DELIMITERS:
            inside = text[len(opening) : -len(closing)]
            if text.startswith(opening) and text.endswith(closing) and inside and closing not in inside:
                text = inside
        if text == before:
            return text


def _after_last_label(text: str) -> str:
    """What follows a last ``Answer:``, on its line or the next. A label that more lines follow is not the last word."""
    labels = list(_LABEL.finditer(text))
    if not labels:
        return ""
    rest = text[labels[-1].end() :].strip()
    if rest.count("**") % 2:  # the emphasis began before the label
        rest = rest.replace("**", "", 1)
    answer = bare(rest.removesuffix("I hope it is correct."))
    first_line = bare(answer.partition("\n")[0])
    if first_line == answer or _LETTER.fullmatch(first_line):
        return first_line
    # A closing remark changes nothing, unless it has a number of its own.
    return "" if re.search(r"\d", answer.partition("\n")[2]) else first_line


def _last_boxes(text: str) -> tuple[str | None, str]:
    """The content of the last box, with that of the boxes which are listed with it, and the text that follows."""
    contents: list[str] = []
    end = 0
    while opening := _BOX.search(text, end):
        closing = _closing_brace(text, opening.end())
        if closing is None:
            break
        between = text[end : opening.start()]
        is_listed = _JOINT.fullmatch(between) and ("\n" not in between or re.search(r"and|or|,", between))
        content = text[opening.end() : closing].strip()
        inner, _ = _last_boxes(content)
        if content:
            contents = [*(contents if is_listed else ()), inner or content]
        end = closing + 1
    return (", ".join(dict.fromkeys(contents)) if contents else None), text[end:]


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
