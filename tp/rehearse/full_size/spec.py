"""What the ranks of a verification are to do, and which ranks those are."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import lcm

from tp.extend.family import ModelShape
from tp.models.layout import Layout
from tp.plan.choice import resolve_auto
from tp.plan.memory import ROW_MULTIPLE
from tp.plan.search import Plan
from tp.plan.workload import PlannedModel
from tp.trainer.config import PolicyConfig


@dataclass(frozen=True, kw_only=True)
class VerifySpec:
    policy: PolicyConfig
    shape: ModelShape
    layout: Layout
    tokens: int
    """In each micro-batch."""
    micro_batches: int
    """Of each replica."""
    reference: bool
    others: Mapping[str, PlannedModel]
    pushes: bool
    """Whether the weights are gathered for a sampler after the step."""
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, plan: Plan) -> "VerifySpec":
        memory_model = plan.memory_model
        choice = plan.best.choice
        layout = plan.best.layout
        shape = memory_model.work.shape
        return cls(
            policy=resolve_auto(_policy(plan), choice),
            shape=shape,
            layout=layout,
            tokens=memory_model.tokens(choice, layout),
            # One more than fills the pipeline, so that what a micro-batch leaves behind shows in the peak.
            micro_batches=min(layout.pp + 1, memory_model.groups(layout)),
            reference=memory_model.work.reference,
            others=memory_model.work.others,
            pushes=memory_model.work.new_tokens is not None,
            ranks=_ranks_that_differ(plan),
        )

    def between_stages(self, shape: ModelShape) -> tuple[int, int, int]:
        """The shape of a micro-batch's activations in that model."""
        split = self.policy.megatron_cfg.sequence_parallel or shape.experts is not None
        sharers = self.layout.cp * (self.layout.tp if split else 1)
        filled = self.tokens + -self.tokens % lcm(ROW_MULTIPLE, sharers)
        return filled // sharers, 1, shape.hidden


def _policy(plan: Plan) -> PolicyConfig:
    """Only what decides memory and collectives, since other settings may be known only on the node."""
    work = plan.memory_model.work
    first, last = work.stage_layers
    settings = {
        "model_name": work.shape.family,
        "precision": work.precision,
        "max_total_sequence_length": work.length,
        "logprob_chunk_size": work.chunk,
        "megatron_cfg": {"num_layers_in_first_pipeline_stage": first, "num_layers_in_last_pipeline_stage": last},
    }
    if adapter := work.adapter:
        lora = {"dim": adapter.rank, "target_modules": adapter.modules, "dropout": work.adapter_dropout}
        settings["lora_cfg"] = {"enabled": True, **lora}
    return PolicyConfig.model_validate(settings)


def _ranks_that_differ(plan: Plan) -> tuple[int, ...]:
    """The first rank of each kind of stage, and a peer of rank 0 in each of its groups."""
    layout = plan.best.layout
    kinds: dict[tuple[int, ...], int] = {}
    for number, layers in enumerate(plan.memory_model.counts.kinds_by_stage(layout)):
        kinds.setdefault(layers, number)
    ends = {0, 1, layout.pp - 2, layout.pp - 1}.intersection(range(layout.pp))
    ranks = {layout.rank(stage=number, replica=0, shard=0) for number in ends.union(kinds.values())}
    ranks.add(layout.rank(stage=0, replica=0, shard=layout.tp - 1))
    ranks.add(layout.rank(stage=0, replica=0, shard=layout.tp * (layout.cp - 1)))
    ranks.add(layout.rank(stage=0, replica=layout.dp - 1, shard=0))
    if layout.ep > 1:
        ranks.add(layout.ep - 1)  # it has the last experts
        ranks.add(layout.stage_size - layout.ep)  # it has the same experts as rank 0
    return tuple(sorted(ranks))
