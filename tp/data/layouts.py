"""The layouts of widely used data sets and tools. Each rewrites a row under the columns that tp knows."""

import re
from typing import Any

from tp.data.rows import BadRow, LeftOut, as_text, is_empty
from tp.data.turns import nested, read_transcript, read_turns
from tp.extend.data_layout import DataLayout

_Row = dict[str, Any]
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def _without(row: _Row, *names: str) -> _Row:
    return {name: value for name, value in row.items() if name not in names}


def _ranked(row: _Row) -> _Row:
    """NeMo-RL's: the lowest rank is the best."""
    completions = nested(row["completions"], "completions")
    try:
        best, *_, worst = sorted(completions, key=lambda one: float(one["rank"]))
        pair = {"prompt": row["context"], "chosen": best["completion"], "rejected": worst["completion"]}
    except (TypeError, ValueError, KeyError):
        raise BadRow("completions should list two, each with a rank and a completion") from None
    if len(completions) > 2:
        raise BadRow(f"has {len(completions)} completions, and a pair has two; write a row for each pair")
    if best["rank"] == worst["rank"]:
        raise LeftOut("rank both completions alike, and are left out")
    return _without(row, "context", "completions") | pair


def _two_responses(row: _Row) -> _Row:
    """HelpSteer3's: below 0, the first is preferred."""
    try:
        preference = float(row["overall_preference"])
    except (TypeError, ValueError):
        raise BadRow("overall_preference should be a number") from None
    if preference == 0:
        raise LeftOut("prefer neither response, and are left out")
    chosen, rejected = ("response1", "response2") if preference < 0 else ("response2", "response1")
    pair = {"prompt": row["context"], "chosen": row[chosen], "rejected": row[rejected]}
    return _without(row, "context", chosen, rejected) | pair


def _rejected_response(row: _Row) -> _Row | None:
    """ms-swift's: the messages end with the chosen response."""
    if row.keys() & {"chosen", "chosen_response"} or is_empty(row["rejected_response"]):
        return None
    *context, chosen = read_turns(row["messages"], "messages")
    pair = {"messages": context, "chosen": chosen, "rejected": row["rejected_response"]}
    return _without(row, "rejected_response") | pair


def _rejected_messages(row: _Row) -> _Row | None:
    if "chosen" in row or is_empty(row["rejected_messages"]):
        return None
    pair = {"chosen": row["messages"], "rejected": row["rejected_messages"]}
    return _without(row, "messages", "rejected_messages") | pair


def _preferred_output(row: _Row) -> _Row:
    """OpenAI's."""
    request = nested(row["input"], "input")
    if not isinstance(request, dict) or "messages" not in request:
        raise BadRow("input should be an object with messages")
    pair = {"chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    return _without(row, "input", "preferred_output", "non_preferred_output") | request | pair


def _calls_as_answers(row: _Row) -> _Row | None:
    """xLAM's: the answers are tool calls, and a tool's parameters have Python's types."""
    if not as_text(row["answers"]).lstrip("[ \n").startswith("{") or '"arguments"' not in as_text(row["answers"]):
        return None
    reply = {"role": "assistant", "tool_calls": row["answers"]}
    try:
        tools = [tool | {"parameters": _schema(tool.get("parameters") or {})} for tool in nested(row["tools"], "tools")]
    except (TypeError, AttributeError):
        raise BadRow("tools should be a list of tool definitions, each a JSON object") from None
    messages = [{"role": "user", "content": row["query"]}, reply]
    return _without(row, "query") | {"messages": messages, "tools": tools}


def _schema(parameters: dict[str, Any]) -> dict[str, Any]:
    if parameters.get("type") == "object":
        return parameters
    properties = {}
    required = []
    for name, parameter in parameters.items():
        python_type = str(parameter.get("type", "str")).lower()
        properties[name] = parameter | {"type": _JSON_TYPES.get(re.split(r"\W", python_type)[0], python_type)}
        if "optional" not in python_type and "default" not in parameter:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _generated_solution(row: _Row) -> _Row | None:
    """OpenMathInstruct's: SFT learns the solution, and a reward gets the short answer."""
    return None if "solution" in row else row | {"solution": row["generated_solution"]}


def _transcript(row: _Row) -> _Row | None:
    """Anthropic's: ``Human:`` and ``Assistant:`` in one text, and a space before the response."""
    prompt = row["prompt"]
    if not isinstance(prompt, str) or "\n\nAssistant:" not in prompt or not (turns := read_transcript(prompt)):
        return None
    if turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip():
        turns.pop()
    if turns[-1]["role"] == "assistant":
        return row | {"prompt": turns}
    responses = [name for name in ("chosen", "rejected", "completion", "response") if isinstance(row.get(name), str)]
    return row | {"prompt": turns} | {name: row[name].removeprefix(" ") for name in responses}


LAYOUTS = [
    DataLayout(name="nemo-rl", columns=("context", "completions"), convert=_ranked),
    DataLayout(
        name="helpsteer3", columns=("context", "response1", "response2", "overall_preference"), convert=_two_responses
    ),
    DataLayout(name="ms-swift", columns=("messages", "rejected_response"), convert=_rejected_response),
    DataLayout(name="ms-swift-messages", columns=("messages", "rejected_messages"), convert=_rejected_messages),
    DataLayout(name="openai", columns=("input", "preferred_output", "non_preferred_output"), convert=_preferred_output),
    DataLayout(name="xlam", columns=("query", "answers", "tools"), convert=_calls_as_answers),
    DataLayout(name="openmath", columns=("generated_solution",), convert=_generated_solution),
    DataLayout(name="transcript", columns=("prompt",), convert=_transcript),
]
