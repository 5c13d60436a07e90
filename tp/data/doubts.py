"""Fields of a row that may change its meaning, and that tp does not follow. Each doubt reads on from "3 rows"."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tp.data.columns import Columns
from tp.data.dialects import REASONING
from tp.data.example import Example
from tp.data.formats import RowFormat
from tp.data.rows import as_flag, as_text, column_name, is_empty
from tp.data.turns import holds_turns

_OF_THE_PROMPT = re.compile(
    r"(answer_|mc_)?(choices|options)|(option|choice)_?[a-e1-5]|[a-e]|endings|contexts?|passages?|paragraphs?|"
    r"documents?|article|story|table|input|inputs|instruction|starter_code|schema|sql_context|history|"
    r"op[a-e]|body|background|situation|premise|hypothesis|initial_reason_steps"
)
_OF_THE_REPLY = re.compile(
    r"(\w+_)?(reasoning|thinking|rationale|solutions?)(_content|_trace|_trajectory|_trajectories)?|explanation|(complex_)?cot|"
    r"chain_of_thought|generations?|attempt"
)
_WEIGHTS = re.compile(r"(sample_|loss_)?weights?|loss_(mask|multiplier|scale)|mask|margin")
_OF_A_TASK = re.compile(r"code|summary|highlights|translation|reply|role")
"""Beside a plain text, they show that it is only a part of the row."""
_VERDICTS = re.compile(r"label|kto_tag|(is_)?correct(ness)?")
_MEDIA = re.compile(r"(image|video|audio)s?")
_KNOWN_IN_A_TURN = {"role", "content", "tool_calls", "tool_call_id", "tool_name", "name", REASONING}
_TELLING_IN_A_TURN = re.compile(r"loss|train|mask|weight|think|thought|reason|refusal|tool|function|image|audio|prefix")
_LOST_BACKSLASH = re.compile(r"[\a\b\f\v][a-z]{2}")


def doubts(example: Example, values: dict[str, Any], columns: Columns, form: RowFormat) -> Iterator[str]:
    if form.template and form.template.names:
        yield from _about_the_template(values, columns, form)
    if example.extra:
        yield from _about_columns(example, columns, form)
    for turn in example.messages + (example.chosen or []) + (example.rejected or []):
        if len(turn) > 2:
            yield from _about_a_turn(turn)
    if form.system and example.messages[0]["content"] != form.system:
        yield "have a system prompt of their own, which they keep; system_prompt is only for the others"
    if example.chosen is not None and example.chosen == example.rejected:
        yield "have a chosen response that equals the rejected one; they are kept, and teach nothing"
    if example.answer and _LOST_BACKSLASH.search(example.answer):
        yield r"have a control character in the answer, as where JSON has \frac for \\frac; double the backslashes"
    learns_answer = form.need == "conversations" and example.messages[-1]["content"] == example.answer
    if learns_answer and isinstance(columns.get("answer", values), list | dict) and "response" not in columns.paths:
        yield f"have a list or a mapping as {columns.name('answer')}, which is learned as JSON; see output_key"
    if form.need == "conversations" and _passes_over_output_key(example, values, columns):
        fix = "name the prompt's column with input_key"
        yield f"end with a reply, which is learned in place of {columns.name('response')}; {fix}"


def _passes_over_output_key(example: Example, values: dict[str, Any], columns: Columns) -> bool:
    path = columns.paths.get("response")
    if "chat" not in columns.paths or path is None or path != columns.paths.get("answer"):
        return False
    named = columns.get("response", values)
    return not (is_empty(named) or holds_turns(named)) and as_text(named) != example.messages[-1]["content"]


def _about_the_template(values: dict[str, Any], columns: Columns, form: RowFormat) -> Iterator[str]:
    assert form.template is not None
    cells, present = form.named_cells(values, columns), form.template.cells(values)
    for name in dict.fromkeys(form.template.names):
        literal = f"so the template's {{{name}}} stays as it is written; if that is meant, write {{{{{name}}}}}"
        if name not in present:
            yield f"have no column {name}, {literal}"
        elif name not in cells:
            yield f"have their reference in {name}, which no prompt gets, {literal}"
        elif cells[name] is None:
            yield f"have nothing at {name}, which the template names"
    asked = next((columns.paths[part][0] for part in ("chat", "prompt") if part in columns.paths), None)
    if asked and not form.template.takes_prompt and column_name(asked) not in _columns_in(tuple(form.template.names)):
        yield f"have a column {asked!r}, which the template leaves out; add {{}} to it"


@lru_cache(16)
def _columns_in(names: tuple[str, ...]) -> set[str]:
    return {column_name(name.partition(".")[0]) for name in names}


@lru_cache(256)
def _suspects(names: tuple[str, ...]) -> list[tuple[str, re.Pattern[str]]]:
    kinds = (_OF_THE_PROMPT, _OF_THE_REPLY, _WEIGHTS, _VERDICTS, _OF_A_TASK, _MEDIA)
    return [(name, kind) for name in names for kind in kinds if kind.fullmatch(column_name(name))]


def _about_columns(example: Example, columns: Columns, form: RowFormat) -> Iterator[str]:
    is_sft = form.need == "conversations"
    for name, kind in _suspects(columns.extra):
        cell = example.extra[name]
        if is_empty(cell):
            continue
        if kind is _MEDIA and form.need:
            yield f"have {name!r}, which the model does not see; for SFT on images, run tp data --to-energon"
        elif kind is _OF_THE_PROMPT and not _is_in(cell, example.messages):
            if not (form.template and column_name(name) in _columns_in(tuple(form.template.names))):
                yield f"have {name!r}, which the model does not see; name it in prompt_template, as '{{}} {{{name}}}'"
        elif kind is _OF_THE_REPLY and is_sft and _is_longer_than_the_reply(cell, example):
            yield f"have {name!r}, which is not learned; put it into the reply, or learn it alone with output_key"
        elif kind is _WEIGHTS and form.need and not as_flag(cell):
            yield f"have {name!r}, and tp weighs all rows alike; remove or repeat rows instead"
        elif kind is _VERDICTS and is_sft and as_flag(cell) is False and example.answer != as_text(cell):
            yield f"have {name}: {as_text(cell)}, and their replies are learned all the same; remove any bad ones"
        elif kind in (_VERDICTS, _OF_A_TASK) and example.is_plain_text:
            yield f"have {name!r}, which is not learned; if the text is a prompt, set input_key and output_key"


def _is_in(cell: Any, turns: list[dict[str, Any]]) -> bool:
    if isinstance(cell, list | dict):
        return all(_is_in(part, turns) for part in (cell.values() if isinstance(cell, dict) else cell))
    text = as_text(cell).strip()
    return any(text in as_text(turn["content"]) for turn in turns)


def _is_longer_than_the_reply(cell: Any, example: Example) -> bool:
    reply = example.messages[-1]
    if isinstance(cell, list) and reply["content"] in cell:
        return False
    return len(as_text(cell).strip()) > len(as_text(reply["content"])) + len(reply.get(REASONING, ""))


def _about_a_turn(turn: dict[str, Any]) -> Iterator[str]:
    for key in turn.keys() - _KNOWN_IN_A_TURN:
        is_followed = key == "weight" and turn[key] == 0
        if not is_followed and turn[key] and _TELLING_IN_A_TURN.search(key.lower()) and key != "finish_reason":
            fix = "a turn is trained in full, or with weight 0 not at all"
            if "function" in key.lower() or "tool" in key.lower():
                fix = "write calls under tool_calls, and definitions in the row's tools"
            yield f"have a turn with {key!r}, which tp ignores; {fix}"
