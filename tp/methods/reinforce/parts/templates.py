"""The built-in prompt templates."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tp.selfplay.base import BasePromptTemplate

_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_SETTINGS = {1: "a single-player game", 2: "a two-player zero-sum game"}


class Boxed(BasePromptTemplate):
    """Asks for reasoning and a boxed action, through the model's chat template."""

    def prompt(self, observation: str, players: int) -> str:
        setting = _SETTINGS.get(players, f"a game of {players} players")
        return (
            f"This is {setting}. Win it, and make only legal moves.\nObservation: {observation}\n"
            "Think it through, then give your action in \\boxed{}."
        )

    def action(self, reply: str) -> str | None:
        boxes = _BOX.findall(reply)
        if not boxes or not (last := str(boxes[-1]).strip()):
            return None
        return last if "[" in last else f"[{last}]"


class Qwen3ZeroShot(Boxed):
    """The same as bare ChatML, with no system prompt, which suits a base model."""

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        turns = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
        return f"{turns}<|im_start|>assistant\n"
