"""Log-probs of given tokens, from a vocabulary that is split over ranks. Logits exist for one chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    """This rank's share, as token ids. The weight's rows beyond it are padding, and are in no softmax."""

    ids: range
    group: Any
    temperature: float
    chunk: int

    def logprobs(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, hidden] to each target's log-prob, and the entropy at its place."""
        result: tuple[Tensor, Tensor] = _Logprobs.apply(hidden, weight, targets, self)
        return result

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = (hidden @ weight[: len(self.ids)].T).float()
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column on this rank, and whether it is on this rank at all, both [tokens, 1]."""
        columns = targets[:, None] - self.ids.start
        return columns.clamp(0, len(self.ids) - 1), (columns >= 0) & (columns < len(self.ids))

    def reduce(self, values: Tensor, op: Any) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, op, self.group)
        return values


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, share: Vocabulary) -> tuple[Tensor, Tensor]:
        logprobs, entropy, normalizers = (hidden.new_empty(len(targets), dtype=torch.float32) for _ in range(3))
        for start in range(0, len(targets), share.chunk):
            rows = slice(start, start + share.chunk)
            logits = share.logits(hidden[rows], weight)
            peak = share.reduce(logits.amax(1), dist.ReduceOp.MAX)
            columns, here = share.locate(targets[rows])
            chosen = (logits.sub_(peak[:, None]).gather(1, columns) * here)[:, 0]
            odds = logits.exp()
            sums = torch.stack([chosen, odds.sum(1), odds.mul_(logits).sum(1)])
            chosen, total, weighted = share.reduce(sums, dist.ReduceOp.SUM)
            logprobs[rows] = chosen - total.log()
            entropy[rows] = total.log() - weighted / total
            normalizers[rows] = peak + total.log()
        ctx.save_for_backward(hidden, weight, targets, normalizers)
        ctx.share = share
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, normalizers = ctx.saved_tensors
        share: Vocabulary = ctx.share
        real = len(share.ids)
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for start in range(0, len(targets), share.chunk):
            rows = slice(start, start + share.chunk)
            columns, here = share.locate(targets[rows])
            slope = share.logits(hidden[rows], weight).sub_(normalizers[rows, None]).exp_()
            slope.scatter_add_(1, columns, -here.float())
            slope = slope.mul_(upstream[rows, None] / -share.temperature).to(hidden.dtype)
            for_hidden[rows] = slope @ weight[:real]
            if for_weight is not None:
                for_weight[:real].addmm_(slope.T, hidden[rows])
        return for_hidden, for_weight, None, None
