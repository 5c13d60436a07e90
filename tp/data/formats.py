"""A row ▶ an `Example`, in the shape that the method needs."""

from typing import Any

from tp.data.columns import Columns
from tp.data.example import Example, Message
from tp.data.prompts import framed
from tp.data.rows import BadRow, Row, as_text, is_empty
from tp.data.source_config import Need
from tp.data.turns import holds_turns, nested, read_tools, read_transcript, read_turns


def to_example(
    row: Row, columns: Columns, need: Need | None, template: tuple[str, ...] | None, system: str | None
) -> Example:
    """Without a need, a row is read as the most that it can be: a pair, a conversation or a prompt."""
    values = row.values
    cells = {part: cell for part in columns.paths if not is_empty(cell := columns.get(part, values))}
    messages = _context(cells, columns)
    source = next((part for part in ("response", "answer") if part in cells), None)
    reply = _as_turns(cells[source], "assistant", columns.name(source)) if source else []
    answered = bool(messages) and messages[-1]["role"] == "assistant"
    paired = columns.paths.keys() >= {"chosen", "rejected"}
    chosen = rejected = None
    if need == "pairs" or (paired and not (need and messages and (reply or answered))):
        messages, chosen, rejected = _pair(Example(messages).prompt, cells, columns)
    elif not answered:
        if not reply and "chat" not in cells and (lacking := columns.paths.keys() & {"response", "answer"}):
            raise BadRow(f"{columns.name(min(lacking))} is empty; fill it in")
        # Some sets repeat the prompt in the response's list of messages.
        messages = reply if messages and reply[: len(messages)] == messages else messages + reply
    if chosen and need in ("prompts", "conversations"):
        messages = messages + chosen
        chosen = None
        rejected = None
    check_turns(messages + (chosen or []) + (rejected or []), need)
    return Example(
        messages=framed(messages, template, as_text(cells["system"]) if "system" in cells else system),
        answer=_answer(cells, reply if chosen else messages),
        chosen=chosen,
        rejected=rejected,
        tools=read_tools(cells.get("tools"), "tools"),
        extra={name: values[name] for name in columns.extra},
        origin=row.origin,
    )


def _as_turns(cell: Any, role: str, column: str) -> list[Message]:
    if isinstance(cell, str | int | float) and not holds_turns(cell):  # the common case, kept quick
        return [{"role": role, "content": as_text(cell)}]
    return read_turns(cell if holds_turns(cell) else {"role": role, "content": cell}, column)


def _context(cells: dict[str, Any], columns: Columns) -> list[Message]:
    part = next((part for part in ("chat", "prompt") if part in columns.paths), None)
    if part is None:
        return []
    if part not in cells:
        raise BadRow(f"{columns.name(part)} is empty; fill it in")
    if part == "chat":
        return read_turns(cells[part], columns.name(part))
    prompt = f"{as_text(cells[part])}\n\n{as_text(cells['input'])}" if "input" in cells else cells[part]
    return _history(cells.get("history")) + _as_turns(prompt, "user", columns.name(part))


def _history(cell: Any) -> list[Message]:
    history = cell and nested(cell, "history")
    if not history:
        return []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return read_turns(history, "history")


def _pair(
    context: list[Message], cells: dict[str, Any], columns: Columns
) -> tuple[list[Message], list[Message], list[Message]]:
    sides = []
    for part in ("chosen", "rejected"):
        if part not in columns.paths:
            raise BadRow(f"has no column {part}, which preference data needs; add it, or map it with {part}_key")
        if part not in cells:
            raise BadRow(f"{columns.name(part)} is empty; fill it in")
        transcript = not context and isinstance(cells[part], str) and read_transcript(cells[part])
        turns = transcript or _as_turns(cells[part], "assistant", columns.name(part))
        if turns[-1]["role"] != "assistant":
            raise BadRow(f"{columns.name(part)} does not end with the assistant's turn")
        sides.append(turns)
    chosen, rejected = sides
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
