"""Log-probs of given tokens, from a vocabulary that is split over ranks. Logits exist for one chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp.device.fusion import fused
from tp.device.kernels import float32_linear


@dataclass(frozen=True)
class TopK:
    """Asks for the ``count`` likeliest of the first ``among`` ids."""

    count: int
    among: int


@dataclass(frozen=True)
class Vocabulary:
    """This rank's share, as token ids. The weight's rows beyond it are padding, and are in no softmax."""

    ids: range
    group: Any
    temperature: float
    chunk: int
    cap: float | None = None
    """See `ModelShape.logit_cap`."""

    def logprobs(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, hidden] to the log-probs of the [tokens, ids] in ``targets``, and the [tokens] entropies."""
        result: tuple[Tensor, Tensor] = _Logprobs.apply(hidden, weight, targets, self)
        return result

    def top_k(self, hidden: Tensor, weight: Tensor, wanted: TopK) -> tuple[Tensor, Tensor]:
        """The ids and their log-probs, both [tokens, count], likeliest first. They have no gradient."""
        ids = hidden.new_empty(len(hidden), wanted.count, dtype=torch.long)
        logprobs = hidden.new_empty(len(hidden), wanted.count, dtype=torch.float32)
        for start in range(0, len(hidden), self.chunk):
            rows = slice(start, start + self.chunk)
            logits = self.logits(hidden[rows], weight)
            max_logit = self.reduce(logits.amax(1), dist.ReduceOp.MAX)
            total = self.reduce(_moments(logits, max_logit, self.temperature)[0], dist.ReduceOp.SUM)
            best, ids[rows] = self._best(logits, wanted)
            logprobs[rows] = (best - max_logit[:, None]) / self.temperature - total.log()[:, None]
            del logits
        return ids, logprobs

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """In float32, and before temperature. In bfloat16 a logit near 20 would be off by up to 0.06."""
        logits = float32_linear(hidden, weight[: len(self.ids)])
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column on this rank, or the nearest, and whether it is on this rank at all."""
        columns = targets - self.ids.start
        return columns.clamp(0, len(self.ids) - 1), (columns >= 0) & (columns < len(self.ids))

    def reduce(self, values: Tensor, op: Any) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, op, self.group)
        return values

    def _best(self, logits: Tensor, wanted: TopK) -> tuple[Tensor, Tensor]:
        """The largest logits of all ranks, and their ids. Each rank offers only its own best."""
        eligible = logits[:, : max(0, wanted.among - self.ids.start)]
        own, columns = eligible.topk(min(wanted.count, eligible.shape[1]))
        shape = (len(logits), self.group.size(), wanted.count)
        offered = logits.new_full(shape, -torch.inf)
        offered_ids = columns.new_zeros(shape)
        offered[:, self.group.rank(), : own.shape[1]] = own
        offered_ids[:, self.group.rank(), : own.shape[1]] = columns + self.ids.start
        best, places = self.reduce(offered, dist.ReduceOp.MAX).flatten(1).topk(wanted.count)
        return best, self.reduce(offered_ids, dist.ReduceOp.MAX).flatten(1).gather(1, places)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, share: Vocabulary) -> tuple[Tensor, Tensor]:
        logprobs = hidden.new_empty(targets.shape, dtype=torch.float32)
        entropy, max_logits, log_totals = (hidden.new_empty(len(targets), dtype=torch.float32) for _ in range(3))
        for start in range(0, len(targets), share.chunk):
            rows = slice(start, start + share.chunk)
            ctx.logits = None
            ctx.logits = share.logits(hidden[rows], weight)  # the last chunk's stay, which saves computing them again
            max_logit = share.reduce(ctx.logits.amax(1), dist.ReduceOp.MAX)
            columns, here = share.locate(targets[rows])
            moments = torch.stack(_moments(ctx.logits, max_logit, share.temperature))
            sums = share.reduce(torch.cat([moments, (ctx.logits.gather(1, columns) * here).T]), dist.ReduceOp.SUM)
            total, weighted, chosen = sums[0], sums[1], sums[2:]
            logprobs[rows] = ((chosen - max_logit) / share.temperature - total.log()).T
            entropy[rows] = total.log() - (weighted / total - max_logit) / share.temperature
            max_logits[rows] = max_logit
            log_totals[rows] = total.log()
        ctx.save_for_backward(hidden, weight, targets, max_logits, log_totals, entropy)
        ctx.share = share
        ctx.set_materialize_grads(False)  # so that a loss which leaves the entropy alone does not pay for it
        return logprobs, entropy

    @staticmethod
    def backward(
        ctx: Any, from_logprobs: Tensor | None, from_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None]:
        """With z a logit over the temperature: d log p_i / d z_j = δ_ij − p_j, and d H / d z_j = −p_j (log p_j + H)."""
        hidden, weight, targets, max_logits, log_totals, entropy = ctx.saved_tensors
        share: Vocabulary = ctx.share
        real, temperature = len(share.ids), share.temperature
        normalizers = max_logits + temperature * log_totals
        pulls = entropy.new_zeros(targets.shape) if from_logprobs is None else from_logprobs / temperature
        scale = -pulls.sum(1)
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for start in reversed(range(0, len(targets), share.chunk)):
            rows = slice(start, start + share.chunk)
            logits = share.logits(hidden[rows], weight) if ctx.logits is None else ctx.logits
            ctx.logits = None
            # At a target it is p - 1 in place of p, a difference that bfloat16 would lose.
            columns, _ = share.locate(targets[rows])
            logprobs = (logits.gather(1, columns) - max_logits[rows, None]) / temperature - log_totals[rows, None]
            same_id = (columns + share.ids.start)[:, :, None] == targets[rows, None, :]
            own = logprobs.expm1() * scale[rows, None] + ((same_id * pulls[rows, None, :]).sum(2) + scale[rows, None])
            if from_entropy is None:
                gradient = _gradient(logits, normalizers[rows], scale[rows], temperature, weight.dtype)
            else:
                entropy_scale = from_entropy[rows] / -temperature
                own += logprobs.exp() * (logprobs + entropy[rows, None]) * entropy_scale[:, None]
                offset = scale[rows] + entropy_scale * entropy[rows]
                gradient = _with_entropy(logits, normalizers[rows], offset, entropy_scale, temperature, weight.dtype)
            own = torch.where(same_id.any(2), own.to(gradient.dtype), gradient.gather(1, columns))
            gradient.scatter_(1, columns, own)
            if share.cap:  # the derivative of tanh is 1 − tanh²
                gradient.mul_(logits.div_(share.cap).square_().neg_().add_(1))
            del logits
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


@fused
def _with_entropy(
    logits: Tensor, normalizers: Tensor, offset: Tensor, scale: Tensor, temperature: float, dtype: torch.dtype
) -> Tensor:
    """p · (scale · log p + offset)."""
    logprobs = (logits - normalizers[:, None]).div_(temperature)
    probabilities = logprobs.exp()
    return probabilities.mul_(logprobs.mul_(scale[:, None]).add_(offset[:, None])).to(dtype)
