"""Bytes for each token that a layer takes in training: its blocks' own, and what passes between them."""

from dataclasses import dataclass

from tp.extend.block import StepSettings
from tp.extend.family import LayerSpec, ModelShape


@dataclass(frozen=True)
class Activations:
    shape: ModelShape
    step: StepSettings

    @property
    def between(self) -> float:
        """What passes from layer to layer, which is all that a recomputed layer keeps."""
        return self.shape.hidden * self.step.width / self.step.token_sharers

    def layer(self, spec: LayerSpec) -> float:
        """What it keeps for the backward pass, with the inputs of its attention and its MLP."""
        return 2 * self.between + sum(block.kept_bytes(self.step) for block in spec.blocks().values())

    @property
    def gathered(self) -> float:
        """Under sequence parallelism, Megatron's buffer for all ranks' tokens. It stays for the whole step."""
        return self.shape.hidden * self.step.width if self.step.token_sharers > 1 else 0

    @property
    def backward(self) -> float:
        """What exists for a moment beside those: the gradients of the widest block, and of its input and output."""
        widest = max(self._widest(spec) for spec in self.shape.kinds)
        return widest + self.shape.hidden * self.step.width + 2 * self.between

    def _widest(self, spec: LayerSpec) -> float:
        sizes = {slot: block.backward_bytes(self.step) for slot, block in spec.blocks().items()}
        sizes["self_attention"] -= spec.mlp.kept_bytes(self.step)  # which is freed by then
        return max(sizes.values())
