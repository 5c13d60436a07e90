"""Lists of messages in any common spelling ▶ the one that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from tp.config.schema import READER
from tp.data.dialects import respelled
from tp.data.example import Message
from tp.data.rows import BadRow, as_text, column_name, is_empty

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_KEYS = {"from": "role", "value": "content", "role": "role", "content": "content"}
_LISTED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def nested(value: Any, what: str) -> Any:
    """A list or mapping, which a table holds as text: JSON, or Python's spelling if pandas wrote it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return parse(value.strip())
    raise BadRow(f"{what} should be JSON, and is {value[:40]!r}")


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LISTED_TURNS.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def read_turns(value: Any, column: str, reader: int = READER) -> list[Message]:
    value = nested(value, column)
    given = [value] if isinstance(value, dict) else value
    if not isinstance(given, list) or not given:
        raise BadRow(f"{column} should be a list of messages, each with role and content")
    turns: list[Message] = []
    for number, one in enumerate(given, 1):
        if _is_plain(one):  # the common case, kept quick
            turns.append({"role": one["role"], "content": one["content"]})
            continue
        turn = _turn(one, f"message {number} of {column}", reader)
        if reader > 1 and turns and _adds_calls(turns[-1], turn):
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        else:
            turns.append(turn)
    return turns


def _is_plain(turn: Any) -> bool:
    if type(turn) is not dict or len(turn) != 2:
        return False
    return turn.get("role") in ("user", "assistant", "system") and type(turn.get("content")) is str


def _adds_calls(reply: Message, turn: Message) -> bool:
    """Some tools write each call of a reply as a turn of its own."""
    calls_alone = turn.keys() - {"weight"} == {"role", "content", "tool_calls"} and not turn["content"]
    return calls_alone and reply["role"] == turn["role"] == "assistant" and reply.get("weight") == turn.get("weight")


def read_transcript(text: str) -> list[Message] | None:
    """A conversation in one text, with ``Human:`` and ``Assistant:`` before its turns."""
    before, *pieces = _SPEAKER.split(text)
    if before.strip() or not pieces:
        return None
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": content} for speaker, content in turns]


def read_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    tools = None if is_empty(value) else nested(value, column)
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"{column} should be a list of tool definitions, each a JSON object")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _turn(given: Any, what: str, reader: int) -> Message:
    if isinstance(given, str) and given.startswith("{"):  # how `datasets` stores messages of unlike shapes
        given = nested(given, what)
    if not isinstance(given, dict):
        raise BadRow(f"{what} should be an object with role and content, and is {as_text(given)[:40]!r}")
    turn = {_KEYS.get(str(key).lower(), str(key)): value for key, value in given.items() if value is not None}
    if reader > 1:
        turn = respelled(turn)
    if "role" not in turn:
        raise BadRow(f"{what} has no role")
    speaker = turn["role"] if turn["role"] in ("user", "assistant") else column_name(str(turn["role"]))
    if speaker not in _ROLES:
        raise BadRow(f"{what} has the role {turn['role']!r}; use system, user, assistant or tool")
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker == "function_call":
        calls = turn.pop("content", None)
    if calls:
        calls = nested(calls, f"the tool call in {what}")
        turn["tool_calls"] = [_call(call, what, reader) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in turn:
        raise BadRow(f"{what} has no content")
    return {"role": _ROLES[speaker], "content": _content(turn.get("content", ""), what)} | {
        key: value for key, value in turn.items() if key not in ("role", "content")
    }


def _content(content: Any, what: str) -> str | list[dict[str, Any]]:
    """Typed parts become one text, which every template can render, unless there are media among them."""
    if not isinstance(content, list) or not all(isinstance(part, dict) and "type" in part for part in content):
        return as_text(content)
    if any(part.get("type") not in ("text", "input_text", "output_text") for part in content):
        return content
    if not all("text" in part for part in content):
        raise BadRow(f"{what} has a part of type text without the key text")
    return "".join(as_text(part["text"]) for part in content)


def _call(call: Any, what: str, reader: int) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow(f"the tool call in {what} has no name")
    # OpenAI's files hold the arguments as JSON text. Templates encode them, and would do so a second time.
    what = f"the tool call's arguments in {what}"
    arguments = nested(function.get("arguments") or {}, what)
    if reader > 1:
        arguments = nested(arguments or function.get("parameters") or {}, what)  # some files encode them twice
        if not isinstance(arguments, dict):
            raise BadRow(f"{what} should be a JSON object, and are {as_text(arguments)[:40]!r}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
