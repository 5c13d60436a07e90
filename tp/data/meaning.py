"""What a row says besides its turns, and that changes how it is trained."""

import re
from dataclasses import replace
from typing import Any

from tp.data.dialects import REASONING
from tp.data.example import Example, Message
from tp.data.rows import BadRow, LeftOut, as_flag, as_text, column_name, is_empty
from tp.data.source_config import DroppedReasoning, Need
from tp.data.turns import nested


def interpreted(example: Example, need: Need | None, drop_reasoning: DroppedReasoning | None) -> Example:
    if example.extra:
        cells = {column_name(name): cell for name, cell in example.extra.items() if not is_empty(cell)}
        if need == "conversations":
            _leave_out_bad_example(example, cells)
        if arguments := _template_arguments(cells):
            example = replace(example, chat_template_kwargs=arguments)
    if example.tools and _tools_are_in_the_text(example):
        example = replace(example, tools=None)
    if drop_reasoning:
        example = _without_reasoning(example, drop_reasoning)
    return example


def _leave_out_bad_example(example: Example, cells: dict[str, Any]) -> None:
    """In data for KTO, a completion with the label false shows what not to say."""
    for name in ("label", "kto_tag"):
        if as_text(cells.get(name)).strip().lower() == "false" and example.answer != as_text(cells[name]):
            raise LeftOut(f"have {name}: false, and are left out; to learn their replies too, rename that column")


def _template_arguments(cells: dict[str, Any]) -> dict[str, Any]:
    arguments = nested(cells.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise BadRow('chat_template_kwargs should be an object, such as {"enable_thinking": false}')
    if "enable_thinking" in cells:
        if (thinks := as_flag(cells["enable_thinking"])) is None:
            raise BadRow(f"enable_thinking should be true or false, and is {as_text(cells['enable_thinking'])[:40]!r}")
        arguments = {"enable_thinking": thinks} | arguments
    if "reasoning_effort" in cells:
        arguments = {"reasoning_effort": cells["reasoning_effort"]} | arguments
    return arguments


def _tools_are_in_the_text(example: Example) -> bool:
    """As in Hermes' files. The chat template would write them a second time."""
    text = as_text(example.messages[0]["content"])
    names = [
        as_text(tool["function"].get("name")) for tool in example.tools or () if isinstance(tool["function"], dict)
    ]
    return bool(names) and all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text) for name in names)


def _without_reasoning(example: Example, which: DroppedReasoning) -> Example:
    if which == "all":
        chosen = example.chosen and list(map(_said, example.chosen))
        rejected = example.rejected and list(map(_said, example.rejected))
        return replace(example, messages=list(map(_said, example.messages)), chosen=chosen, rejected=rejected)
    last = max((place for place, turn in enumerate(example.messages) if turn["role"] == "user"), default=0)
    return replace(example, messages=[*map(_said, example.messages[:last]), *example.messages[last:]])


def _said(turn: Message) -> Message:
    if turn["role"] != "assistant":
        return turn
    turn = {key: value for key, value in turn.items() if key != REASONING}
    if isinstance(turn["content"], str) and "</think>" in turn["content"]:
        turn["content"] = turn["content"].rpartition("</think>")[2].lstrip("\n")
    return turn
