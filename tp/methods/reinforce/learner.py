"""The settings of the learner and of vLLM under Unstable Baselines' names, and the policy of tp that they make."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Literal

from tp.config.derived import completed, omitting
from tp.config.schema import Context, Finding, Section, setting
from tp.inference.config import GenerationConfig, VllmConfig
from tp.loop.config import SampledPolicyConfig
from tp.models.adapters import EXPERTS
from tp.plan.choice import AUTO
from tp.trainer.config import Module


class AdapterConfig(Section):
    lora_rank: int = setting(32, "The adapter's rank.", ge=1, le=512)
    lora_alpha: float = setting(32.0, "The adapter's output is scaled by lora_alpha / lora_rank.", gt=0)
    lora_dropout: float = setting(0.0, "Dropout on the adapter's inputs.", ge=0, lt=1)
    target_modules: list[Module] = setting([], "The modules that get an adapter; empty is all of them.")

    def check(self, context: Context) -> Iterable[Finding]:
        if EXPERTS in self.target_modules:
            yield Finding("target_modules", "vLLM plays opponents as adapters, and takes none on experts; remove them")


class LearnerConfig(Section):
    type: Literal["reinforce"] = setting("reinforce", "The algorithm.")
    num_gpus: int | None = setting(
        1, "Devices that train, while the profile's others sample; null has all do both in turn, as one learner.", ge=1
    )
    model_name: str | None = setting(None, "The top-level model_name decides; this may repeat it.")
    total_training_steps: int | None = setting(None, "training_iterations decides; this may repeat it.", ge=1)
    local_batch_size: int = setting(384, "Turns in a batch, for each of num_gpus.", ge=1, often=True)
    micro_batch_size: int | None = setting(
        None, "A micro-batch has the tokens of this many sequences of the greatest length; null is planned.", ge=1
    )
    learning_rate: float = setting(1e-6, "Peak learning rate.", ge=0, le=1, often=True)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate falls after the warm-up."
    )
    lr_warmup_ratio: float = setting(0.01, "Share of the iterations that warm the learning rate up.", ge=0, le=1)
    epochs: int = setting(2, "Passes over each batch, each with one update.", ge=1)
    grad_clip: float | None = setting(0.2, "Gradients are scaled down to this norm; null turns that off.", gt=0)
    max_train_len: int | None = setting(None, "Only this many tokens of a prompt and its reply are trained on.", ge=2)
    max_generation_len: int = setting(4096, "Divides the loss. By default also the longest reply.", ge=1, often=True)
    lora_cfg: AdapterConfig = AdapterConfig()
    activation_checkpointing: bool | None = setting(None, "Recompute layers to save memory; null is planned.")
    gradient_checkpointing: bool | None = setting(None, "Another name for activation_checkpointing.")
    use_trainer_cache: bool = setting(False, "Has no meaning on Megatron.")

    def check(self, context: Context) -> Iterable[Finding]:
        if self.use_trainer_cache:
            yield Finding("use_trainer_cache", "has no meaning on Megatron, whose trainer keeps no KV cache", True)
        if context.devices and (self.num_gpus or 1) > context.devices:
            yield Finding("num_gpus", f"is more than the profile's {context.devices}; lower it, or take more devices")
        elif context.samplers and self.num_gpus:
            trainers = (context.devices or 0) - context.samplers
            if trainers != self.num_gpus:
                yield Finding(
                    "num_gpus", f"only scales the batch, since the profile gives the trainer {trainers}", True
                )

    def miniature(self) -> dict[str, Any]:
        return {"num_gpus": None, "local_batch_size": 8}


class SamplerConfig(Section):
    model_name: str | None = setting(None, "The top-level model_name decides; this may repeat it.")
    temperature: float = setting(0.7, "The policy's temperature. The trainer uses the same.", ge=0.01, often=True)
    eval_temperature: float | None = setting(None, "In evaluation; 0 is greedy, and null is temperature.", ge=0)
    top_k: int | None = setting(50, "Sample among this many likeliest tokens.", ge=1)
    top_p: float = setting(0.95, "Sample among the likeliest tokens that add up to this probability.", gt=0, le=1)
    max_tokens: int | None = setting(None, "Most tokens in a reply; null is learner.max_generation_len.", ge=1)
    max_model_len: int = setting(8192, "Most tokens in a prompt and its reply.", ge=2, often=True)
    max_parallel_seq: int = setting(100, "Most replies that one engine samples at a time.", ge=1)
    max_loras: int = setting(8, "Most adapters in one engine's batch.", ge=1)
    lora_config: AdapterConfig | None = setting(
        None, "Its lora_rank makes room for opponents with a larger rank than the learner's. The rest may repeat that."
    )


class _Engine(VllmConfig):
    max_loras: int = 1
    max_num_seqs: int = 1
    max_lora_rank: int = 1

    def engine_options(self) -> dict[str, Any]:
        return {"max_loras": self.max_loras, "max_num_seqs": self.max_num_seqs, "max_lora_rank": self.max_lora_rank}


class _Generation(GenerationConfig):
    vllm_cfg: _Engine = _Engine()


class SelfPlayPolicyConfig(SampledPolicyConfig):
    generation: _Generation = _Generation()

    def check(self, context: Context) -> Iterable[Finding]:
        return ()  # the root reports these, under the keys that the user wrote

    def findings(self, context: Context) -> Iterable[Finding]:
        for finding in super().check(context):
            yield Finding(_COPIED.get(finding.key, f"policy.{finding.key}"), finding.message, finding.warning)


_COPIED = {
    "model_name": "model_name",
    "max_total_sequence_length": "vllm_config.max_model_len",
    "max_grad_norm": "learner.grad_clip",
    "optimizer.kwargs.lr": "learner.learning_rate",
    "megatron_cfg.scheduler.lr_decay_style": "learner.lr_scheduler_type",
    "lora_cfg.dim": "learner.lora_cfg.lora_rank",
    "lora_cfg.alpha": "learner.lora_cfg.lora_alpha",
    "lora_cfg.dropout": "learner.lora_cfg.lora_dropout",
    "lora_cfg.target_modules": "learner.lora_cfg.target_modules",
    "generation.temperature": "vllm_config.temperature",
    "generation.top_k": "vllm_config.top_k",
    "generation.top_p": "vllm_config.top_p",
    "generation.vllm_cfg.max_loras": "vllm_config.max_loras",
    "generation.vllm_cfg.max_num_seqs": "vllm_config.max_parallel_seq",
}
_DERIVED: dict[str, Callable[[Any], Any]] = {key: attrgetter(source) for key, source in _COPIED.items()} | {
    "lora_cfg.enabled": lambda _: True,
    "megatron_cfg.scheduler.lr_warmup_iters": lambda c: round(c.learner.lr_warmup_ratio * c.training_iterations),
    "generation.max_new_tokens": lambda c: c.vllm_config.max_tokens or c.learner.max_generation_len,
    "generation.val_temperature": lambda c: _first(c.vllm_config.eval_temperature, c.vllm_config.temperature),
    "generation.vllm_cfg.max_lora_rank": lambda c: max(
        one.lora_rank for one in (c.learner.lora_cfg, c.vllm_config.lora_config) if one
    ),
}
EngineSettings = omitting(SelfPlayPolicyConfig, _DERIVED)
"""What is left to set under ``policy``, mostly by a profile."""


def _first(*values: Any) -> Any:
    return next((value for value in values if value not in (None, AUTO)), AUTO)


def _micro_batch_tokens(config: Any) -> int | None:
    learner, length = config.learner, config.vllm_config.max_model_len
    return learner.micro_batch_size and learner.micro_batch_size * min(length, learner.max_train_len or length)


def _recompute(config: Any) -> bool | None:
    wishes = {config.learner.activation_checkpointing, config.learner.gradient_checkpointing} - {None}
    return any(wishes) if wishes else None


PLANNED = {
    "sequence_packing.train_mb_tokens": ("learner.micro_batch_size", _micro_batch_tokens),
    "megatron_cfg.activation_checkpointing": ("learner.activation_checkpointing", _recompute),
}
"""Keys that stay under ``policy``, where a profile may pin them. The learner's take the place of ``auto``."""


def policy_of(config: Any, given: Section | None) -> SelfPlayPolicyConfig:
    """``given`` is what was written under ``policy``."""

    def planned(key: str) -> Any:
        return _first(given and attrgetter(key)(given), PLANNED[key][1](config))

    values = {key: partial(source, config) for key, source in _DERIVED.items()}
    return completed(SelfPlayPolicyConfig, given, values | {key: partial(planned, key) for key in PLANNED})
