"""Log-probs of given tokens, from a vocabulary that is split over ranks. Logits exist for one chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp.device.fusion import fused
from tp.device.kernels import float32_linear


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
        """In float32, and before temperature. In bfloat16 a logit near 20 would be off by up to 0.06."""
        return float32_linear(hidden, weight[: len(self.ids)])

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
            ctx.logits = None
            ctx.logits = share.logits(hidden[rows], weight)  # the last chunk's stay, which saves computing them again
            max_logit = share.reduce(ctx.logits.amax(1), dist.ReduceOp.MAX)
            columns, here = share.locate(targets[rows])
            chosen = (ctx.logits.gather(1, columns) * here)[:, 0]
            sums = torch.stack([chosen, *_moments(ctx.logits, max_logit, share.temperature)])
            chosen, total, weighted = share.reduce(sums, dist.ReduceOp.SUM)
            logprobs[rows] = (chosen - max_logit) / share.temperature - total.log()
            entropy[rows] = total.log() - (weighted / total - max_logit) / share.temperature
            normalizers[rows] = max_logit + share.temperature * total.log()
        ctx.save_for_backward(hidden, weight, targets, normalizers, logprobs)
        ctx.share = share
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, normalizers, logprobs = ctx.saved_tensors
        share: Vocabulary = ctx.share
        real = len(share.ids)
        scale = upstream / -share.temperature
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for start in reversed(range(0, len(targets), share.chunk)):
            rows = slice(start, start + share.chunk)
            logits = share.logits(hidden[rows], weight) if ctx.logits is None else ctx.logits
            ctx.logits = None
            gradient = _gradient(logits, normalizers[rows], scale[rows], share.temperature, weight.dtype)
            del logits
            # At the target it is p - 1 in place of p, a difference that bfloat16 would lose.
            columns, here = share.locate(targets[rows])
            own = (logprobs[rows].expm1() * scale[rows]).to(gradient.dtype)
            gradient.scatter_(1, columns, torch.where(here, own[:, None], gradient.gather(1, columns)))
            for_hidden[rows] = gradient @ weight[:real]
            if for_weight is not None:
                for_weight[:real].addmm_(gradient.T, hidden[rows])
            del gradient
        return for_hidden, for_weight, None, None


@fused
def _moments(logits: Tensor, max_logit: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's sum of exponentials, and of exponentials times logits."""
    exponentials = (logits - max_logit[:, None]).div_(temperature).exp_()
    return exponentials.sum(1), exponentials.mul_(logits).sum(1)


@fused
def _gradient(logits: Tensor, normalizers: Tensor, scale: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    return (logits - normalizers[:, None]).div_(temperature).exp_().mul_(scale[:, None]).to(dtype)
