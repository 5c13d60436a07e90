"""REINFORCE's arithmetic: from turns to samples, and from log-probs to losses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from torch import Tensor

from tp.selfplay import Turn
from tp.trainer.batch import Batch, Sample
from tp.trainer.packing import common_length


def grouped(turns: Sequence[Turn], length: int | None, iteration: int) -> list[list[Sample]]:
    """A group's common beginning is computed once: the rules that a seat is told, or a whole prompt that recurs."""
    prompts = [tuple(turn.ids[: -len(turn.logprobs)]) for turn in turns]
    counts = Counter(prompts)
    roles = defaultdict(list)
    for turn, prompt in zip(turns, prompts, strict=True):
        roles[turn.game, turn.seat].append(prompt)
    rules = {role: common_length(some) for role, some in roles.items()}
    groups: dict[Hashable, list[Sample]] = defaultdict(list)
    for turn, prompt in zip(turns, prompts, strict=True):
        role = (turn.game, turn.seat)
        ids = turn.ids[:length]
        trained = [at >= len(prompt) for at in range(len(ids))]
        extras: dict[str, float | list[float]] = {"advantage": turn.reward, "sampled": turn.logprobs[: sum(trained)]}
        extras["age"] = iteration - turn.iteration
        recurs = counts[prompt] * (len(prompt) - rules[role]) > len(prompt)
        groups[prompt if recurs else role].append(Sample(ids, trained, extras))
    return [*groups.values()]


def reinforce_loss(max_generation_len: int, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss for each turn. The gap is that of the turns which these very weights played."""
    gap = (batch.logprobs.detach() - batch["sampled"]).abs()[batch["age"] == 0]
    losses = -batch.sum(batch["advantage"] * batch.logprobs) / max_generation_len
    return losses, {"entropy": batch.entropy, "logprob_gap": gap}
