"""The blocks that families share. Their bytes follow their modules in tp/trainer, tensor by tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Any, Literal

from tp.errors import InputError
from tp.extend.block import Block, StepSettings, require_size
from tp.extend.weights import Weight

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
Activation = Literal["silu", "gelu_tanh"]
DELTA_CHUNK = 64
"""Tokens that the delta rule takes at a time."""


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """RMSNorm."""

    eps: float
    zero_centred: bool = False
    """Whether it scales by 1 + weight."""

    module = "tp.trainer.layers:NormModule"

    def weights(self) -> Iterator[Weight]:
        yield Weight("weight", (self.tensor("weight", self.hidden),))

    def kept_bytes(self, step: StepSettings) -> float:
        return self.bytes_for(self.hidden / step.token_sharers, step)

    def bytes_for(self, numbers: float, step: StepSettings) -> float:
        """A fused norm keeps its input. torch's on a CPU does in float32, and the normalised values to train it."""
        if step.gpu or self.zero_centred:
            return numbers * step.width
        return numbers * (4 if step.frozen else 8)

    def allows_cp(self, tp: int, cp: int) -> bool:
        return not self.is_recurrent


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary position embeddings."""

    head_dim: int
    max_positions: int
    parameters: Mapping[str, Any] = field(hash=False)
    """transformers' ``rope_parameters``: ``rope_type``, ``rope_theta`` and that type's own keys."""
    axes: tuple[int, ...] = ()
    """Where an image's tokens have positions in time (0), height (1) and width (2): each rotated pair's axis."""

    def __post_init__(self) -> None:
        kind = self.parameters["rope_type"]
        if kind not in _ROPE_TYPES:
            raise InputError(f"the model's rope_type is {kind}, and tp supports {', '.join(_ROPE_TYPES)}")


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None = None
    """How many tokens a token sees, itself included. None is all before it."""
    scale: float | None = None
    """The factor on the scores. None is 1 / sqrt(head_dim)."""
    qkv_bias: bool = False
    qk_norm: Norm | None = None
    """A norm over each head, of which queries and keys have one each: ``q_norm`` and ``k_norm``."""
    qk_norm_spans_heads: bool = False
    """Whether each of those two norms is over all of a token's heads together."""
    gated: bool = False
    """Each head's query is followed by a gate for that head's output."""
    output_bias: bool = False
    sinks: bool = False
    """Whether each head has a learned score that takes part in its softmax, and has no value."""
    value_norm_eps: float | None = None
    """Where it is set, each head's values go through an RMSNorm with no weight."""
    values_from_keys: bool = False
    """Whether the keys' projection gives the values too."""

    module = "tp.trainer.attention:AttentionModule"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window is not None:
            require_size(f"{self.name}.window", self.window)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def output_width(self) -> int:
        return self.query_width

    def weights(self) -> Iterator[Weight]:
        key_width = self.kv_heads * self.head_dim
        rows = {"q": self.query_width * (1 + self.gated), "k": key_width}
        if not self.values_from_keys:
            rows["v"] = key_width
        matrices = tuple(self.tensor(f"{part}_proj.weight", count, self.hidden) for part, count in rows.items())
        yield Weight("linear_qkv.weight", matrices, "qkv", kv_heads=self.kv_heads)
        if self.qkv_bias:
            biases = tuple(self.tensor(f"{part}_proj.bias", count) for part, count in rows.items())
            yield Weight("linear_qkv.bias", biases, "qkv", kv_heads=self.kv_heads)
        if self.qk_norm:
            for name, width in (("q_norm.weight", self.query_width), ("k_norm.weight", key_width)):
                yield Weight(name, (self.tensor(name, width if self.qk_norm_spans_heads else self.head_dim),))
        yield Weight("linear_proj.weight", (self.tensor("o_proj.weight", self.hidden, self.query_width),), "columns")
        if self.output_bias:
            yield Weight("output_bias", (self.tensor("o_proj.bias", self.hidden),))
        if self.sinks:
            yield Weight("sinks", (self.tensor("sinks", self.heads),), "rows")

    def kept_bytes(self, step: StepSettings) -> float:
        query = self.query_width / step.tp
        key = max(1, self.kv_heads / step.tp) * self.head_dim
        # The values are a view, which keeps the whole projection. Ranks that share a head have gathered all of it.
        projected_heads = self.heads * (1 + self.gated) + (2 - self.values_from_keys) * self.kv_heads
        projected = projected_heads * self.head_dim / (step.tp if step.tp <= self.kv_heads else 1)
        outputs = query * (1 + (not step.gpu or self.sinks or step.cp > 1) + 2 * self.gated)
        normalised = self.qk_norm.bytes_for(query + key, step) if self.qk_norm else 0
        if self.value_norm_eps is not None:
            normalised += 2 * key * step.width
        if self.value_norm_eps is not None or step.cp > 1:  # the values are then a copy
            projected = 0
        if step.cp > 1:  # keys and values, each head of which goes to every rank that has one of its queries
            key *= 2 * step.cp // gcd(max(1, self.kv_heads // step.tp), step.cp)
        dropped = step.dropout_bytes(self.hidden / step.token_sharers + query)
        return (projected + query + key + outputs) * step.width + normalised + dropped

    def allows_tp(self, size: int) -> bool:
        ranks_share_a_head = size % self.kv_heads == 0 and self.head_dim % size == 0
        return self.heads % size == 0 and (self.kv_heads % size == 0 or ranks_share_a_head)

    def allows_cp(self, tp: int, cp: int) -> bool:
        return self.heads % (tp * cp) == 0 and not self.is_recurrent

    def cache_per_token(self, tp: int) -> float:
        return 2 * max(1, self.kv_heads / tp) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Block):
    """The gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    output_norm: Norm

    module = "tp.trainer.linear_attention:LinearAttentionModule"
    is_recurrent = True

    @property
    def branch_tokens(self) -> int | None:
        """A branch keeps its first state, 4 * key_dim bytes for each value. A token keeps 16 for each, or more."""
        if self.module != LinearAttention.module:  # a subclass's own module may know nothing of branches
            return None
        return -(-self.key_dim // 4)

    def weights(self) -> Iterator[Weight]:
        keys = self.key_heads * self.key_dim
        values = self.value_heads * self.value_dim
        qkv = (keys, keys, values)
        inputs = (
            replace(self.tensor("in_proj_qkv.weight", sum(qkv), self.hidden), sections=qkv),
            self.tensor("in_proj_z.weight", values, self.hidden),
            self.tensor("in_proj_b.weight", self.value_heads, self.hidden),
            self.tensor("in_proj_a.weight", self.value_heads, self.hidden),
        )
        yield Weight("in_proj.weight", inputs, "rows")
        yield Weight("conv", (replace(self.tensor("conv1d.weight", sum(qkv), 1, self.kernel), sections=qkv),), "rows")
        for name in ("A_log", "dt_bias"):
            yield Weight(name, (self.tensor(name, self.value_heads),), "rows")
        yield Weight("out_norm.weight", (self.tensor("norm.weight", self.value_dim),))
        yield Weight("out_proj.weight", (self.tensor("out_proj.weight", self.hidden, values),), "columns")

    def kept_bytes(self, step: StepSettings) -> float:
        values = self.value_heads * self.value_dim / step.tp
        repeated_keys = self.value_heads * self.key_dim / step.tp
        mixed = 2 * self.key_heads * self.key_dim / step.tp + values
        projected = (mixed + values) * step.width
        if step.cp > 1:  # the convolution keeps the copy that has travelled
            projected += mixed * step.width
        chunks = DELTA_CHUNK * self.value_heads / step.tp
        if step.gpu:
            rule = (values + 2 * repeated_keys + chunks) * step.width
        else:  # transformers' reference, in float32, with a state for each chunk
            rule = 4 * (8 * repeated_keys + 4 * values + 6 * chunks + values * self.key_dim / DELTA_CHUNK)
        around_the_norm = 2 * values * step.width
        return projected + rule + around_the_norm

    def backward_bytes(self, step: StepSettings) -> float:
        """fla's states for each chunk, its transformed keys and values, and the gradients of those and its inputs."""
        if not step.gpu:
            return 0.0
        values = self.value_heads * self.value_dim / step.tp
        repeated_keys = self.value_heads * self.key_dim / step.tp
        states = values * self.key_dim / DELTA_CHUNK
        return (2 * states + 6 * repeated_keys + 3 * values) * step.width

    def allows_tp(self, size: int) -> bool:
        return self.key_heads % size == 0 and self.value_heads % size == 0

    def allows_cp(self, tp: int, cp: int) -> bool:
        return self.module == LinearAttention.module and self.allows_tp(tp * cp)

    def state_per_sequence(self, tp: int) -> float:
        return self.value_heads * self.key_dim * self.value_dim / tp


@dataclass(frozen=True, kw_only=True)
class MLP(Block):
    """A gated linear unit: SwiGLU, unless it has another ``activation``."""

    ffn: int
    activation: Activation = "silu"

    module = "tp.trainer.layers:MLPModule"

    def weights(self) -> Iterator[Weight]:
        inner = tuple(self.tensor(f"{part}_proj.weight", self.ffn, self.hidden) for part in ("gate", "up"))
        yield Weight("linear_fc1.weight", inner, "rows")
        yield Weight("linear_fc2.weight", (self.tensor("down_proj.weight", self.hidden, self.ffn),), "columns")

    def kept_bytes(self, step: StepSettings) -> float:
        """Gate, up, and their product."""
        ffn = self.ffn / step.tp
        return 3 * ffn * step.width + step.dropout_bytes(self.hidden / step.token_sharers + ffn)

    def backward_bytes(self, step: StepSettings) -> float:
        """Under LoRA there is also the adapter's output."""
        return (3 if step.frozen else 2) * self.ffn / step.tp * step.width

    def allows_tp(self, size: int) -> bool:
        return self.ffn % size == 0

    def allows_cp(self, tp: int, cp: int) -> bool:
        return not self.is_recurrent

    @property
    def inner_width(self) -> int:
        return 3 * self.ffn
