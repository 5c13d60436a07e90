"""The block of a mixture of experts. Its bytes follow tp/trainer/experts.py, tensor by tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from tp.extend.block import Block, StepSettings
from tp.extend.blocks import MLP, Activation
from tp.extend.weights import Weight


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """Gated MLPs, of which each token uses `active` out of `count`. A softmax over all of them gives their shares."""

    count: int
    active: int
    ffn: int
    renormalize: bool
    activation: Activation = "silu"
    shared: MLP | None = None
    """An expert that all tokens use. Its name starts at the layer, as this block's does."""
    shared_gate: bool = False
    """Whether the sigmoid of ``shared_expert_gate`` scales the shared expert's output."""
    stacked: bool = False
    """Whether the files hold all experts' projections as two tensors. Where they are at hand, they decide."""
    balancing_coefficient: float | None = None
    """The weight of the load-balancing loss, as the model was published."""

    module = "tp.trainer.experts:MixtureOfExperts"
    balances_each_sample: ClassVar[bool] = False
    """Whether that loss evens out each sample in each layer. Otherwise it evens out a step's tokens in all layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.active > self.count:
            raise ValueError(f"a token is to use {self.active} experts of {self.count}")

    def weights(self) -> Iterator[Weight]:
        yield from self.router_weights()
        yield from self.expert_weights()
        if self.shared:
            for weight in self.shared.weights():
                yield replace(weight, megatron=f"shared.{weight.megatron}")
        if self.shared_gate:
            yield Weight("shared_gate", (self.tensor("shared_expert_gate.weight", 1, self.hidden),))

    def router_weights(self) -> Iterator[Weight]:
        yield Weight("router.weight", (self.tensor("gate.weight", self.count, self.hidden),))

    def expert_weights(self) -> Iterator[Weight]:
        if self.stacked:
            inner = [self.tensor("experts.gate_up_proj", self.count, 2 * self.ffn, self.hidden)]
            outer = [self.tensor("experts.down_proj", self.count, self.hidden, self.ffn)]
        else:
            names = [f"experts.{number}.{{}}_proj.weight" for number in range(self.count)]
            inner = [self.tensor(name.format(part), self.ffn, self.hidden) for name in names for part in ("gate", "up")]
            outer = [self.tensor(name.format("down"), self.hidden, self.ffn) for name in names]
        yield Weight("experts.fc1", tuple(inner), "experts")
        yield Weight("experts.fc2", tuple(outer), "experts")

    def kept_bytes(self, step: StepSettings) -> float:
        """The router's choices and orders, and for each copy of a token its input, gate, up and their product."""
        logits = 0 if self.renormalize else 4 * self.count
        routing = (logits + 32 * self.active) / step.token_sharers
        copy: float = (self.hidden + 3 * self.ffn) * step.width + 20
        if step.adapts_experts:
            copy += step.dropout_bytes(self.hidden + self.ffn)
        shared = self.shared.kept_bytes(replace(step, dropout=False)) if self.shared else 0
        gated = self.shared_gate * self.hidden / step.token_sharers * step.width
        return routing + self.copies(step) * copy + shared + gated

    def backward_bytes(self, step: StepSettings) -> float:
        """Copies that travel have their gradient twice. By then their gate, up and product are gone."""
        travelling = 2 * self.hidden - self.ffn if step.ep > 1 else 0
        adapted = self.hidden * step.adapts_experts  # the adapter's own gradient for the copies
        return self.copies(step) * (max(self.hidden + 2 * self.ffn, travelling) + adapted) * step.width

    def allows_tp(self, size: int) -> bool:
        return self.shared is None or self.shared.allows_tp(size)

    def allows_cp(self, tp: int, cp: int) -> bool:
        return not self.is_recurrent

    def crowding(self, ep: int) -> float:
        """An allowance for the busiest rank's tokens over the mean, which grows as each rank has fewer experts."""
        return float(1 + 0.5 * ((ep - 1) / self.count) ** 0.5)

    def copies(self, step: StepSettings) -> float:
        """How many copies the busiest rank's experts take, for each token of the micro-batch."""
        return self.active * self.crowding(step.ep) / step.token_sharers

    @property
    def active_parameters(self) -> float:
        shared = self.shared.active_parameters if self.shared else 0
        return self.hidden * (self.count + 3 * self.active * self.ffn) + shared

    @property
    def inner_width(self) -> int:
        shared = self.shared.inner_width if self.shared else 0
        return self.active * (3 * self.ffn + self.hidden) + shared
