"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tp.families import Experts, ModelFamily, ModelShape, StepSettings, Weight, with_defaults
from tp.models.families import llama

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "router_aux_loss_coef": 0.001,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
"""transformers' own. vLLM 0.32.0 takes the last two, and the bias, whatever the config says."""
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_HARMLESS_KEYS = ("experts_per_token", "initial_context_length")
"""The names of OpenAI's own code for values that the config has twice."""


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """Each matrix has a row for each input, and gate and up take turns in its columns."""

    alpha: float
    limit: float

    module = "tp.trainer.experts:ClampedMixture"

    def router_weights(self) -> Iterator[Weight]:
        yield Weight("router.weight", (self.tensor("router.weight", self.count, self.hidden),))
        yield Weight("router.bias", (self.tensor("router.bias", self.count),))

    def expert_weights(self) -> Iterator[Weight]:
        sizes = {"fc1": ("gate_up_proj", self.hidden, 2 * self.ffn), "fc2": ("down_proj", self.ffn, self.hidden)}
        for own, (name, inputs, outputs) in sizes.items():
            matrices = self.tensor(f"experts.{name}", self.count, inputs, outputs)
            yield Weight(f"experts.{own}", (matrices,), "experts", transposed=True)
            yield Weight(f"experts.{own}_bias", (self.tensor(f"experts.{name}_bias", self.count, outputs),), "experts")

    def kept_bytes(self, step: StepSettings) -> float:
        """Each copy also has two rows that pick its expert's biases."""
        return super().kept_bytes(step) + self.copies(step) * 2 * self.count / step.ep * step.width


def shape(given: llama.Config) -> ModelShape:
    config = with_defaults(given, _DEFAULTS)
    rope = llama.rope_parameters(config, 150000.0)
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        rope |= _YARN
    bias = config["attention_bias"]
    attention = replace(llama.attention(config, rope), qkv_bias=bias, output_bias=bias, sinks=True)
    by_kind = {llama.FULL: attention, llama.SLIDING: replace(attention, window=config["sliding_window"])}
    experts = ClampedExperts(
        name="mlp",
        hidden=config["hidden_size"],
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        ffn=config["intermediate_size"],
        renormalize=True,
        stacked=True,
        balancing_coefficient=config["router_aux_loss_coef"],
        alpha=config["swiglu_alpha"],
        limit=config["swiglu_limit"],
    )
    kinds = llama.layer_types(config, period=2)
    model = llama.decoder(config, [llama.layer(config, by_kind[kind], experts) for kind in kinds])
    return replace(model, sampling_fault=_sampling_fault(config, kinds, rope))


def _sampling_fault(config: llama.Config, kinds: list[str], rope: llama.Config) -> str | None:
    for key in ("attention_bias", "swiglu_alpha", "swiglu_limit"):
        if config[key] != _DEFAULTS[key]:
            return f"its {key} is {config[key]}, and vLLM would take {_DEFAULTS[key]}"
    if any((kind == llama.SLIDING) != (number % 2 == 0) for number, kind in enumerate(kinds)):
        return "vLLM would give a window to every other layer, whatever its layer_types say"
    if rope["rope_type"] != "yarn":
        return f"its rope_type is {rope['rope_type']}, and vLLM would take yarn"
    return None


FAMILY = ModelFamily("gpt_oss", shape, _HARMLESS_KEYS)
