"""REINFORCE's arithmetic: from turns to samples, and from log-probs to losses."""

from collections.abc import Sequence

from torch import Tensor

from tp.selfplay import Turn
from tp.trainer.batch import Batch, Sample


def grouped(turns: Sequence[Turn], length: int | None, iteration: int) -> list[list[Sample]]:
    """A seat's prompts begin with the same rules, which a group computes once. Tokens past ``length`` are cut."""
    groups: dict[tuple[str, int], list[Sample]] = {}
    for turn in turns:
        ids, prompt = turn.ids[:length], len(turn.ids) - len(turn.logprobs)
        trained = [at >= prompt for at in range(len(ids))]
        extras: dict[str, float | list[float]] = {"advantage": turn.reward, "sampled": turn.logprobs[: sum(trained)]}
        extras["fresh"] = float(turn.iteration == iteration)
        groups.setdefault((turn.game, turn.seat), []).append(Sample(ids, trained, extras))
    return [*groups.values()]


def reinforce_loss(max_generation_len: int, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss for each turn. The gap is that of the turns which these very weights played."""
    gap = (batch.logprobs.detach() - batch["sampled"]).abs()[batch["fresh"] > 0]
    losses = -batch.sum(batch["advantage"] * batch.logprobs) / max_generation_len
    return losses, {"entropy": batch.entropy, "logprob_gap": gap}
