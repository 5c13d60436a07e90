"""Other tools' spellings inside a turn ▶ tp's: reasoning, a turn that is not trained, and a reply that is begun."""

from typing import Any

from tp.data.rows import as_flag, as_text, is_empty

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
_ROLES = {"tool_call": "function_call", "tool_response": "tool", "tool_result": "tool"}
_TRAINED_KEYS = (
    *("weight", "loss_weight", "loss_scale"),
    *("loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
"""False or 0 under any of these leaves a turn out of the loss."""
_UNTRAINED_KEYS = ("masked",)
_PREFILL_KEYS = ("prefix", "partial")


def respelled(turn: dict[str, Any]) -> dict[str, Any]:
    """What it cannot make sense of stays as it is."""
    turn = dict(turn)
    if "role" in turn:
        turn["role"] = _ROLES.get(as_text(turn["role"]), turn["role"])
    thoughts = [turn.pop(key) for key in REASONING_KEYS if isinstance(turn.get(key), str)]
    parts = turn.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        thoughts += [_text_of(part) for part in parts if part.get("type") in REASONING_KEYS]
        turn["content"] = [_respelled_part(part) for part in parts if part.get("type") not in REASONING_KEYS]
    if thoughts := [thought for thought in thoughts if not is_empty(thought)]:
        turn[REASONING] = "\n\n".join(dict.fromkeys(thoughts))
        turn.setdefault("content", "")
    trained = _pop_flags(turn, _TRAINED_KEYS) + [not flag for flag in _pop_flags(turn, _UNTRAINED_KEYS)]
    if not all(trained):
        turn["weight"] = 0
    if any(_pop_flags(turn, _PREFILL_KEYS)):
        turn["prefix"] = True
    return turn


def _pop_flags(turn: dict[str, Any], keys: tuple[str, ...]) -> list[bool]:
    return [bool(as_flag(turn.pop(key))) for key in keys if key in turn and as_flag(turn[key]) is not None]


def _text_of(part: dict[str, Any]) -> str:
    return as_text(next((part[key] for key in ("text", "value", *REASONING_KEYS) if key in part), ""))


def _respelled_part(part: dict[str, Any]) -> dict[str, Any]:
    is_text = part.get("type") == "text" and "text" not in part
    key = next((key for key in ("value", "content") if is_text and key in part), None)
    return {"type": "text", "text": part[key]} if key else part
