"""OpenAI's format for chat completions: from a request's body to calls, and from replies to a response's body."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tp.data.example import Message
from tp.envs.calls import Call, Reply

MODEL = "policy"


class BadRequest(Exception):
    """The agent gets it as the status 400."""


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def for_template(self) -> Message:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content or ())
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        message |= self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = list(map(_for_template, self.tool_calls))
        return message


def _for_template(call: _ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments
    with suppress(ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


class ChatRequest(BaseModel):
    """Other fields, such as top_p and seed, give way to the run's own settings."""

    model: str | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            # A lone surrogate, as in a program's undecodable output, would stop the tokenizer.
            request = cls.model_validate_json(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
        except ValidationError as error:
            first = error.errors()[0]
            is_content = "content" in first["loc"]
            place = ".".join(map(str, first["loc"][:3] if is_content else first["loc"]))
            raise BadRequest(f"{place}: {'tp takes only text' if is_content else first['msg']}") from None
        except ValueError:
            raise BadRequest("the body is not JSON") from None
        if (request.response_format or {}).get("type", "text") != "text":
            raise BadRequest("response_format: tp does not constrain what is sampled; ask for the format in the prompt")
        if request.logprobs:
            raise BadRequest("logprobs: tp keeps them for training, and does not return them")
        if request.messages[-1].role == "assistant":
            raise BadRequest("messages: the last one is the assistant's, so there is nothing to reply to")
        return request

    def calls(self, use_temperature: bool) -> list[Call]:
        call = Call(
            messages=[message.for_template() for message in self.messages],
            tools=self.tools or [],
            may_call_tools=self.tool_choice != "none",
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature if use_temperature else None,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            chat_template_kwargs=self.chat_template_kwargs or {},
        )
        return [call] * (self.n or 1)

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = [
            {"index": index, "message": _message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
            for index, reply in enumerate(replies)
        ]
        return self._head(replies, "chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def chunks(self, replies: Sequence[Reply]) -> Iterator[dict[str, Any]]:
        head = self._head(replies, "chat.completion.chunk")
        for index, reply in enumerate(replies):
            delta = _message(reply)
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": _finish_reason(reply)}]}
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": _usage(replies)}

    def _head(self, replies: Sequence[Reply], kind: str) -> dict[str, Any]:
        """It has no real time, which an agent might put into a prompt."""
        return {"id": f"chatcmpl-{replies[0].id}", "object": kind, "created": 0, "model": self.model or MODEL}


def _message(reply: Reply) -> dict[str, Any]:
    if not reply.tool_calls:
        return {"role": "assistant", "content": reply.content}
    calls = [
        {
            "id": f"call_{reply.id}{number}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for number, call in enumerate(reply.tool_calls)
    ]
    return {"role": "assistant", "content": reply.content or None, "tool_calls": calls}


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if reply.tool_calls else "stop"


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    prompt, completion = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
