"""Gemma 4's own blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tp.families import MLP, Block, Experts, Norm, StepSettings, Weight

_NORMS = {
    "dense_input": "pre_feedforward_layernorm",
    "dense_output": "post_feedforward_layernorm_1",
    "routed_input": "pre_feedforward_layernorm_2",
    "routed_output": "post_feedforward_layernorm_2",
}
"""Each norm's name in the module, and in transformers."""


@dataclass(frozen=True, kw_only=True)
class LayerScalar(Block):
    """A fixed factor on a layer's result."""

    module = "tp_gemma.modules:LayerScalarModule"

    def weights(self) -> Iterator[Weight]:
        yield Weight("factor", (self.tensor("layer_scalar", 1),), is_buffer=True)

    def kept_bytes(self, step: StepSettings) -> float:
        return 0.0

    def allows_cp(self, tp: int, cp: int) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLP(Experts):
    """The sum of an MLP and of experts, each between two norms. The router has a third norm before it."""

    dense: MLP
    eps: float

    module = "tp_gemma.modules:ExpertsBesideMLPModule"

    @property
    def routed(self) -> Experts:
        """The experts by themselves."""
        sizes = {"hidden": self.hidden, "count": self.count, "active": self.active, "ffn": self.ffn}
        return Experts(name="", renormalize=True, activation=self.activation, stacked=self.stacked, **sizes)

    @property
    def norms(self) -> dict[str, Norm]:
        return {own: Norm(name=name, hidden=self.hidden, eps=self.eps) for own, name in _NORMS.items()}

    def weights(self) -> Iterator[Weight]:
        yield Weight("routed.router.weight", (self.tensor("router.proj.weight", self.count, self.hidden),))
        yield Weight("router_input.weight", (self.tensor("router.scale", self.hidden),))
        yield Weight("expert_scales", (self.tensor("router.per_expert_scale", self.count),))
        parts = {"routed": self.routed.expert_weights(), "dense": self.dense.weights()}
        for name, weights in (parts | {name: norm.weights() for name, norm in self.norms.items()}).items():
            yield from (replace(weight, megatron=f"{name}.{weight.megatron}") for weight in weights)

    def kept_bytes(self, step: StepSettings) -> float:
        """Of five norms, three share their input, and the outputs of those three are kept."""
        norm = self.norms["dense_input"].kept_bytes(step)
        normalised = self.hidden / step.token_sharers * step.width
        around = (3 if step.gpu else 5) * norm + normalised
        return self.routed.kept_bytes(step) + self.dense.kept_bytes(replace(step, dropout=False)) + around

    def allows_tp(self, size: int) -> bool:
        return self.dense.allows_tp(size)

    @property
    def active_parameters(self) -> float:
        return self.routed.active_parameters + self.dense.active_parameters

    @property
    def inner_width(self) -> int:
        return self.routed.inner_width + self.dense.inner_width
