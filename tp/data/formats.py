"""A row ▶ an `Example`, in the shape that the method needs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tp.data.columns import Columns
from tp.data.dialects import REASONING
from tp.data.example import Example, Message
from tp.data.prompts import PromptTemplate, framed
from tp.data.rows import BadRow, Row, as_text, column_name, is_empty
from tp.data.source_config import Need
from tp.data.turns import holds_turns, nested, read_tools, read_transcript, read_turns

_Cells = dict[str, Any]
"""A row's cells that are not empty, by their part."""
_REFERENCES = ("response", "answer", "chosen", "rejected")


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    need: Need | None
    """Without one, a row is read as the most that it can be: a pair, a conversation or a prompt."""
    template: PromptTemplate | None
    system: str | None
    reader: int
    """At 1, rows are read as for a run that tp 0.1.0 began."""
    mixes_tasks: bool = False
    """Then only some rows may need an answer. Each task's rewards are tried on its own."""

    def to_example(self, row: Row, columns: Columns) -> Example:
        values, need = row.values, self.need
        for first, second, complaint in columns.twins:
            if self.reader == 1 or values[first] != values[second]:
                raise BadRow(complaint)
        cells = {part: cell for part in columns.paths if not is_empty(cell := columns.get(part, values))}
        extra = {name: values[name] for name in columns.extra}
        if "text" in columns.paths:
            return Example(self._plain_text(cells, columns), extra=extra, origin=row.origin)
        messages = self._context(cells, columns)
        source = "response" if "response" in cells else "answer" if "answer" in cells else None
        reply = self._turns(cells[source], "assistant", columns.name(source)) if source else []
        label = _label(extra) if extra and self.reader > 1 and not columns.paths.keys() & _REFERENCES else None
        prefill = ""
        if self.reader > 1 and len(messages) > 1:
            messages, prefill = self._without_prefill(messages, cells, has_reference=bool(reply or label))
        answered = bool(messages) and messages[-1]["role"] == "assistant"
        paired = "chosen" in columns.paths and "rejected" in columns.paths
        chosen = rejected = None
        if need == "pairs" or (paired and not (need and messages and (reply or answered))):
            messages, chosen, rejected = self._pair(Example(messages).prompt, cells, columns)
            if prefill:
                chosen, rejected, prefill = _begun(prefill, chosen), _begun(prefill, rejected), ""
        elif not answered:
            lacking = columns.paths.keys() & {"response", "answer"}
            if lacking and not (reply or "chat" in cells or self.mixes_tasks):
                raise BadRow(f"{columns.name(min(lacking))} is empty; fill it in")
            if label:
                reply = [{"role": "assistant", "content": label}]
            if prefill and need == "conversations":
                reply, prefill = _begun(prefill, reply), ""
            # Some sets repeat the prompt in the response's list of messages.
            repeats = len(reply) >= len(messages) > 0 and reply[: len(messages)] == messages
            messages = reply if repeats else self._as_context(messages, cells) + reply
        if chosen and need in ("prompts", "conversations"):
            messages = self._as_context(messages, cells) + chosen
            chosen = None
            rejected = None
        check_turns(messages + (chosen or []) + (rejected or []), need)
        system = as_text(cells["system"]) if "system" in cells else self.system
        return Example(
            messages=framed(messages, self.template, self.named_cells(values, columns), system),
            answer=_answer(cells, reply if chosen else messages),
            chosen=chosen,
            rejected=rejected,
            tools=read_tools(cells["tools"], "tools") if "tools" in cells else None,
            extra=extra,
            origin=row.origin,
            prefill=prefill,
        )

    def named_cells(self, values: dict[str, Any], columns: Columns) -> dict[str, Any]:
        """Those that the prompt template names. It never gets a reference: {answer} there shows a reply's form."""
        if not (self.template and self.template.names and self.reader > 1):
            return {}
        hidden = {columns.paths[part][0] for part in _REFERENCES if len(columns.paths.get(part, ())) == 1}
        return self.template.cells({name: cell for name, cell in values.items() if name not in hidden})

    def _turns(self, cell: Any, role: str, column: str) -> list[Message]:
        listed = holds_turns(cell)
        if not listed and isinstance(cell, str | int | float):  # the common case, kept quick
            return [{"role": role, "content": as_text(cell)}]
        return read_turns(cell if listed else {"role": role, "content": cell}, column, self.reader)

    def _plain_text(self, cells: _Cells, columns: Columns) -> list[Message]:
        name = columns.name("text")
        if self.need in ("prompts", "pairs") or self.template or self.system or self.reader == 1:
            raise BadRow(f"has only a plain text, and no prompt; if {name} is the prompt, set input_key to {name}")
        if "text" not in cells:
            raise BadRow(f"{name} is empty; fill it in")
        return [{"role": "assistant", "content": as_text(cells["text"])}]

    def _context(self, cells: _Cells, columns: Columns) -> list[Message]:
        part = "chat" if "chat" in columns.paths else "prompt" if "prompt" in columns.paths else None
        if part is None:
            is_made_by_template = self.template and not self.template.takes_prompt
            return [{"role": "user", "content": "…"}] if is_made_by_template else []
        if part not in cells:
            raise BadRow(f"{columns.name(part)} is empty; fill it in")
        if part == "chat":
            return read_turns(cells[part], columns.name(part), self.reader)
        prompt = f"{as_text(cells[part])}\n\n{as_text(cells['input'])}" if "input" in cells else cells[part]
        turns = self._turns(prompt, "user", columns.name(part))
        return self._history(cells["history"]) + turns if "history" in cells else turns

    def _history(self, cell: Any) -> list[Message]:
        history = cell and nested(cell, "history")
        if not history:
            return []
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            roles = ("user", "assistant")
            history = [{"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)]
        return read_turns(history, "history", self.reader)

    def _without_prefill(self, turns: list[Message], cells: _Cells, has_reference: bool) -> tuple[list[Message], str]:
        """An assistant's turn at the end of a prompt begins the reply, where the row has the reply elsewhere."""
        last = turns[-1]
        if (
            last["role"] != "assistant"
            or not isinstance(last["content"], str)
            or last.keys() & {"tool_calls", REASONING}
        ):
            return turns, ""
        for_sft = self.need == "conversations"
        continued = "response" in cells or "chosen" in cells or (has_reference and not for_sft)
        if ("prompt" in cells and continued) or (last.get("prefix") and not for_sft):
            return turns[:-1], last["content"]
        return turns, ""

    def _as_context(self, turns: list[Message], cells: _Cells) -> list[Message]:
        """The assistant's turns inside a prompt are not to be learned. Those of Alpaca's history are."""
        if self.reader == 1 or self.need == "prompts" or len(turns) < 2 or "prompt" not in cells or "history" in cells:
            return turns
        return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]

    def _pair(
        self, context: list[Message], cells: _Cells, columns: Columns
    ) -> tuple[list[Message], list[Message], list[Message]]:
        chosen, rejected = map(partial(self._side, context, cells, columns), ("chosen", "rejected"))
        if chosen[0]["role"] == rejected[0]["role"] == "assistant":
            if not context:
                raise BadRow("has chosen and rejected but no prompt; add a column prompt, or map one with prompt_key")
            return context, chosen, rejected
        # Each side is a whole conversation, and the context is what they begin with.
        last = min(len(chosen), len(rejected)) - 1
        shared = next((i for i in range(last) if chosen[i] != rejected[i]), last)
        if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
            raise BadRow("chosen and rejected answer different prompts; they must be equal up to an assistant's turn")
        system = [turn for turn in context[:1] if turn["role"] == "system" != chosen[0]["role"]]
        return system + chosen[:shared], chosen[shared:], rejected[shared:]

    def _side(self, context: list[Message], cells: _Cells, columns: Columns, part: str) -> list[Message]:
        if part not in columns.paths:
            raise BadRow(f"has no column {part}, which preference data needs; add it, or map it with {part}_key")
        if part not in cells:
            raise BadRow(f"{columns.name(part)} is empty; fill it in")
        transcript = not context and isinstance(cells[part], str) and read_transcript(cells[part])
        turns = transcript or self._turns(cells[part], "assistant", columns.name(part))
        if turns[-1]["role"] != "assistant":
            raise BadRow(f"{columns.name(part)} does not end with the assistant's turn")
        return turns


def _label(extra: dict[str, Any]) -> str | None:
    """Where a row has no other reference, as in slime's files."""
    labels = [cell for name, cell in extra.items() if column_name(name) == "label" and not is_empty(cell)]
    return as_text(labels[0]) if labels else None


def _begun(prefill: str, reply: list[Message]) -> list[Message]:
    if not reply or reply[0]["role"] != "assistant" or not isinstance(reply[0]["content"], str):
        return reply
    return [reply[0] | {"content": prefill + reply[0]["content"]}, *reply[1:]]


def _answer(cells: dict[str, Any], turns: list[Message]) -> str | None:
    if "answer" in cells and not holds_turns(cells["answer"]):
        return as_text(cells["answer"])
    content = turns[-1]["content"] if turns and turns[-1]["role"] == "assistant" else None
    return content if content and isinstance(content, str) else None


def check_turns(messages: list[Message], need: Need | None, media: bool = False) -> None:
    if not any(turn["role"] in ("user", "system") and not is_empty(turn["content"]) for turn in messages):
        raise BadRow("has no prompt; add a user message")
    if need and not media and not all(isinstance(turn["content"], str) for turn in messages):
        raise BadRow("has an image or another part that is not text; SFT trains on images after tp data --to-energon")
    replies = (turn for turn in messages if turn["role"] == "assistant" and turn.get("weight") != 0)
    if need == "conversations" and all(is_empty(turn["content"]) and "tool_calls" not in turn for turn in replies):
        raise BadRow("has no reply of the assistant to learn; add one, or name its column with output_key")
