"""The weight map of a LoRA adapter, derived from the model's. Its sources carry peft's names."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tp.extend.blocks import MLP
from tp.extend.family import ModelShape
from tp.extend.weights import HFTensor, Weight

MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    modules: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def targets(self, weight: Weight) -> list[HFTensor]:
        return _matching(weight, self.modules)

    def weights(self, base: Weight) -> Iterator[Weight]:
        """A and B for one of the model's weights. B has a row for each of the base's, and leaves out some."""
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


def peft_name(tensor: str, factor: str) -> str:
    return f"base_model.model.{tensor.removesuffix('.weight')}.lora_{factor}.weight"


def adaptable(model: ModelShape) -> tuple[str, ...]:
    """The modules of this model that can take an adapter. In vLLM an MLP's would also reach the experts."""
    blocks = [block for block in model.block_counts if not (model.experts and isinstance(block, MLP))]
    weights = [weight for block in blocks for weight in block.weights()]
    return tuple(module for module in MODULES if any(_matching(weight, [module]) for weight in weights))


def _matching(weight: Weight, modules: Collection[str]) -> list[HFTensor]:
    endings = tuple(f".{module}.weight" for module in modules)
    return [] if weight.split == "experts" else [one for one in weight.sources if one.name.endswith(endings)]
