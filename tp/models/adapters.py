"""The weight map of a LoRA adapter, derived from the model's. Its sources carry peft's names."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tp.extend.blocks import MLP, Attention
from tp.extend.experts import Experts
from tp.extend.family import ModelShape
from tp.extend.weights import HFTensor, Weight
from tp.models.stacks import stack_of

MODULES = ("q_proj", "q_b_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = "experts"
"""The module that stands for both stacks of a layer's routed experts. Each expert has an A and a B in each."""
TRANSPOSED = ".T"
"""It follows a stack's name in the names of its A and B, where their product is the transpose of what it holds."""


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    modules: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def has_experts(self) -> bool:
        """vLLM then gets the merged weights, and no adapter."""
        return EXPERTS in self.modules

    def stack(self, weight: Weight) -> HFTensor | None:
        """The stack of experts that the weight is, if that is adapted."""
        return stack_of(weight) if self.has_experts else None

    def targets(self, weight: Weight) -> list[HFTensor]:
        return _matching(weight, self.modules)

    def weights(self, base: Weight) -> Iterator[Weight]:
        """A and B for one of the model's weights. B has a row for each of the base's, and leaves out some."""
        if stack := self.stack(base):
            yield from self._for_experts(base, stack)
        targets = self.targets(base)
        if not targets:
            return
        down = tuple(HFTensor(peft_name(source.name, "A"), (self.rank, source.shape[1])) for source in targets)
        up = tuple(
            HFTensor(peft_name(source.name, "B") if source in targets else "", (source.shape[0], self.rank))
            for source in base.sources
        )
        module = base.megatron.removesuffix("weight")
        by_columns = base.split == "columns"
        yield replace(base, megatron=module + "lora.down", sources=down, split="columns" if by_columns else "whole")
        yield replace(base, megatron=module + "lora.up", sources=up, split="whole" if by_columns else base.split)

    def _for_experts(self, base: Weight, stack: HFTensor) -> Iterator[Weight]:
        count, outputs, inputs = stack.shape
        name = stack.name
        if base.transposed:
            outputs, inputs = inputs, outputs
            name += TRANSPOSED
        down = HFTensor(peft_name(name, "A"), (count, self.rank, inputs))
        up = HFTensor(peft_name(name, "B"), (count, outputs, self.rank))
        yield Weight(f"{base.megatron}_lora.down", (down,), "experts", base.layer)
        yield Weight(f"{base.megatron}_lora.up", (up,), "experts", base.layer)


def peft_name(tensor: str, factor: str) -> str:
    return f"base_model.model.{tensor.removesuffix('.weight')}.lora_{factor}.weight"


def adaptable(model: ModelShape) -> tuple[str, ...]:
    """The modules of this model that vLLM takes an adapter for. There an MLP's would also reach the experts."""
    blocks = [block for block in model.block_counts if not (model.experts and isinstance(block, MLP | Experts))]
    weights = [weight for block in blocks for weight in block.weights()]
    modules = [module for module in MODULES if any(_matching(weight, [module]) for weight in weights)]
    if any(block.values_from_keys for block in model.blocks(Attention)):
        modules.remove("k_proj")  # vLLM has a copy of it for the values, which the adapter would not reach
    return tuple(modules)


def _matching(weight: Weight, modules: Collection[str]) -> list[HFTensor]:
    endings = tuple(f".{module}.weight" for module in modules)
    return [] if weight.split == "experts" else [one for one in weight.sources if one.name.endswith(endings)]
