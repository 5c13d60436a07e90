"""One row of data, whatever file and format it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""A turn as chat templates take it: ``role`` and ``content``, and maybe ``tool_calls`` and others."""


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    """The whole conversation or, in preference data, the context that both responses share."""
    answer: str | None = None
    """The reference that a reward compares with."""
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The columns that have no other use."""
    origin: str = field(default="", compare=False)
    """The file and row, for messages."""
    prefill: str = ""
    """In RL, how the reply begins. The model goes on from there."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The row's own arguments of the chat template. They win over the config's."""
    _task: str = ""
    """Its name, where the row's source gives one."""

    @property
    def is_plain_text(self) -> bool:
        """A text with no prompt, which is trained as it is, without the chat template."""
        return len(self.messages) == 1 and self.messages[0]["role"] == "assistant"

    @property
    def prompt(self) -> list[Message]:
        """The conversation without the assistant's final reply, if it has one."""
        end = len(self.messages)
        while end and self.messages[end - 1]["role"] == "assistant":
            end -= 1
        return self.messages[:end]
