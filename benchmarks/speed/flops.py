"""The arithmetic that a step cannot do without, counted once for both sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.speed.work import Work

Lengths = tuple[int, list[int]]
"""The tokens of a row's prompt, and those of each reply that it comes with."""


@dataclass(frozen=True)
class Size:
    body: int
    """Parameters in the layers' matrices."""
    head: int
    attention: int
    """Layers times heads times a head's width."""

    def forward(self, prompt: int, replies: Sequence[float]) -> float:
        """The prompt is computed once, nothing is padded, and only the replies need logits."""
        pairs = prompt**2 / 2 + sum(reply * (prompt + reply / 2) for reply in replies)
        return 2 * self.body * (prompt + sum(replies)) + 2 * self.head * sum(replies) + 4 * self.attention * pairs


def step_flops(work: Work, size: Size, rows: Sequence[Lengths], new_tokens: float, opening: int = 0) -> float:
    """The mean over the timed steps. Training is three forward passes; sampling and a reference are one each.

    All prompts begin with the same ``opening`` tokens, which count once a step.
    """
    passes = 3 + (work.method == "grpo") + (work.kl > 0)
    timed = (size.forward(prompt, replies or [new_tokens] * work.samples) for prompt, replies in rows[work.batch :])
    return passes * (work.batch * fmean(timed) - (work.batch - 1) * size.forward(opening, []))
