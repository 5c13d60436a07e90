"""Reads tool calls in the forms that the model families write, and offers tools where a template does not."""

import json
import re
from typing import Any

from tp.data.example import Message
from tp.data.thinking import after_thinking

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_NAME_FIRST = re.compile(r"([\w.-]+)\s*(<arg_key>.*)?", re.DOTALL)
UNREAD_FORMS = ("<|call|>", "<|tool_call>", "[TOOL_CALLS]", "<function_calls>", "tool▁calls▁begin")
"""What marks a call in the chat templates of gpt-oss, Gemma 4, Mistral, OLMo 3 and DeepSeek."""
_OFFER = (
    "You can use these tools:\n{}\n"
    'To use one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and wait for the result.'
)


def read_calls(text: str, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """JSON in tags (Qwen2, Qwen3), XML in tags (Qwen3.5, GLM) or bare JSON (Llama 3). Those in thinking don't count."""
    text = after_thinking(text)
    if bodies := _TAGGED.findall(text):
        return [_from_xml(body, tools) or _from_json(body) or {"name": None, "arguments": {}} for body in bodies]
    bare = _from_json(text.strip().removeprefix("<|python_tag|>"), arguments=None)
    return [bare] if bare else []


def without_calls(text: str) -> str:
    """What is left of a text in which `read_calls` has found some."""
    thinking, closing, answer = text.rpartition("</think>")
    return (thinking + closing + (_TAGGED.sub("", answer) if _TAGGED.search(answer) else "")).strip()


def _parse(text: str, otherwise: Any) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return otherwise


def _from_json(text: str, arguments: str | None = "{}") -> dict[str, Any] | None:
    if not isinstance(call := _parse(text, None), dict):
        return None
    given = call.get("arguments", call.get("parameters", arguments))
    given = _parse(given, None) if isinstance(given, str) else given
    readable = isinstance(call.get("name"), str) and isinstance(given, dict)
    return {"name": call["name"], "arguments": given} if readable else None


def _from_xml(text: str, tools: list[dict[str, Any]]) -> dict[str, Any] | None:
    """These forms quote nothing, so only the tool's definition says whether 12 is text."""
    if match := _FUNCTION.fullmatch(text.strip()):
        given = _PARAMETER.findall(match[2])
    elif match := _NAME_FIRST.fullmatch(text.strip()):
        given = _KEY_AND_VALUE.findall(match[2] or "")
    else:
        return None
    functions = [tool.get("function", tool) for tool in tools]
    named = [function for function in functions if function.get("name") == match[1]]
    declared = (named[0].get("parameters") or {}).get("properties", {}) if named else {}
    arguments = {
        name: value if declared.get(name, {}).get("type", "string") == "string" else _parse(value, value)
        for name, value in given
    }
    return {"name": match[1], "arguments": arguments}


def spelled_out(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows no tools, or has an unread form. They go into the system prompt."""
    offer = _OFFER.format("\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools))
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, offer])}, *map(_in_words, messages[len(own) :])]


def _in_words(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"])
    written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {"role": message["role"], "content": message["content"] + written}
