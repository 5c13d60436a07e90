"""Latent attention, and experts that a sigmoid routes."""

from collections.abc import Iterator
from dataclasses import dataclass

from tp.families import Attention, Experts, Norm, StepSettings, Weight

_LATENT_EPS = 1e-6
"""transformers' and DeepSeek's own code leave these two norms at their default, whatever ``rms_norm_eps`` is."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Keys and values come from one short vector for each token. All heads share the rotated end of their keys."""

    query_rank: int | None
    """Where it is set, the queries come from a short vector too."""
    kv_rank: int
    value_dim: int
    interleaved: bool
    """Whether a rotated pair is two neighbours. Otherwise it is one number of each half."""

    module = "tp.trainer.latent_attention:LatentAttentionModule"

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def expanded_width(self) -> int:
        """All heads' values, and the parts of their keys that are not rotated."""
        return self.heads * (self.head_dim - self.rotary.head_dim + self.value_dim)

    def latent_norm(self, rank: int) -> Norm:
        return Norm(name="latent_norm", hidden=rank, eps=_LATENT_EPS)

    def weights(self) -> Iterator[Weight]:
        if self.query_rank:
            yield Weight("q_down", (self.tensor("q_a_proj.weight", self.query_rank, self.hidden),))
            yield Weight("q_norm.weight", (self.tensor("q_a_layernorm.weight", self.query_rank),))
            queries = self.tensor("q_b_proj.weight", self.query_width, self.query_rank)
        else:
            queries = self.tensor("q_proj.weight", self.query_width, self.hidden)
        yield Weight("linear_q.weight", (queries,), "rows")
        cached = self.kv_rank + self.rotary.head_dim
        yield Weight("kv_down", (self.tensor("kv_a_proj_with_mqa.weight", cached, self.hidden),))
        yield Weight("kv_norm.weight", (self.tensor("kv_a_layernorm.weight", self.kv_rank),))
        yield Weight("linear_kv.weight", (self.tensor("kv_b_proj.weight", self.expanded_width, self.kv_rank),), "rows")
        yield Weight("linear_proj.weight", (self.tensor("o_proj.weight", self.hidden, self.output_width),), "columns")

    def kept_bytes(self, step: StepSettings) -> float:
        latent = ((self.query_rank or 0) + self.kv_rank) / step.token_sharers
        normalised = self.latent_norm(self.kv_rank).bytes_for(latent, step) + latent * step.width
        # The values are a view, which keeps the whole projection, unless they have travelled.
        values = self.output_width if step.cp > 1 else self.expanded_width
        outputs = self.output_width * (1 + (not step.gpu or step.cp > 1))
        dropped = step.dropout_bytes(self.hidden / step.token_sharers + self.output_width / step.tp)
        return (2 * self.query_width + values + outputs) / step.tp * step.width + normalised + dropped

    def backward_bytes(self, step: StepSettings) -> float:
        """Those of the queries, keys, values and outputs."""
        return 2 * (self.query_width + self.output_width) / step.tp * step.width

    def allows_tp(self, size: int) -> bool:
        return self.heads % size == 0

    def cache_per_token(self, tp: int) -> float:
        """Every rank holds all of it."""
        return self.kv_rank + self.rotary.head_dim


@dataclass(frozen=True, kw_only=True)
class SigmoidExperts(Experts):
    """A token takes its best experts within its best groups. A fixed bias counts in that choice, and not in shares."""

    groups: int
    active_groups: int
    scale: float

    module = "tp.trainer.experts:SigmoidMixture"
    balances_each_sample = True

    def __post_init__(self) -> None:
        super().__post_init__()
        each, rest = divmod(self.count, self.groups)
        if rest or each < 2 or self.active_groups > self.groups or self.active_groups * each < self.active:
            raise ValueError(f"{self.count} experts do not suit n_group {self.groups}, topk_group {self.active_groups}")

    def router_weights(self) -> Iterator[Weight]:
        yield from super().router_weights()
        yield Weight("router.choice_bias", (self.tensor("gate.e_score_correction_bias", self.count),), is_buffer=True)
