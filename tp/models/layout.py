"""How a job's devices divide the model and the batch."""

from dataclasses import dataclass

from tp.extend.family import ModelShape


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    """Ranks of one pipeline stage that divide the experts among them. It takes no devices of its own."""
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    cp: int = 1
    """Ranks of a replica that each take a stretch of every micro-batch's tokens."""

    @property
    def stage_size(self) -> int:
        """The ranks of one pipeline stage."""
        return self.tp * self.cp * self.dp

    def rank(self, *, stage: int, replica: int, shard: int) -> int:
        """Megatron counts through TP first, then CP, DP and PP. ``shard`` counts through the first two."""
        return (stage * self.dp + replica) * self.tp * self.cp + shard

    def replica_ranks(self, replica: int) -> list[int]:
        stages = range(self.pp)
        shards = range(self.tp * self.cp)
        return [self.rank(stage=stage, replica=replica, shard=shard) for stage in stages for shard in shards]

    def for_other_model(self, shape: ModelShape) -> "Layout":
        """The same ranks for a model beside the policy, whose layers are cut evenly."""
        return Layout(self.tp, self.pp, self.dp, self.ep if shape.experts else 1, cp=self.cp)

    def suits_other_model(self, shape: ModelShape) -> bool:
        own = self.for_other_model(shape)
        splits_heads = own.tp in shape.tensor_parallel_sizes and shape.allows_cp(own.tp, own.cp)
        return splits_heads and shape.divisible_experts % own.ep == 0 and own.cuts(shape.layers)

    def cuts(self, layers: int) -> bool:
        """Whether every layer has a stage, and every stage a layer."""
        stages = self.stage_layers(layers)
        return len(stages) == self.pp and min(stages) >= 1 and sum(stages) == layers

    def stage_layers(self, layers: int) -> list[int]:
        """Layers on each pipeline stage. The last, which also computes logits, is the first to get fewer."""
        first, last = ([count] if count else [] for count in (self.first_stage_layers, self.last_stage_layers))
        stages = self.pp - len(first) - len(last)
        each, extra = divmod(layers - sum(first + last), max(stages, 1))
        return [*first, *(each + (stage < extra) for stage in range(stages)), *last]
