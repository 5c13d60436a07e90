"""How a job's devices divide the model and the batch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 1

    def stage_layers(self, layers: int) -> list[int]:
        """Layers on each pipeline stage. The last, which also computes logits, is the first to get fewer."""
        each, extra = divmod(layers, self.pp)
        return [each + (stage < extra) for stage in range(self.pp)]
