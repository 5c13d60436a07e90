"""The trainer's settings, under NeMo-RL's key names."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tp.config.schema import Context, Finding, Section, setting, unused_while_off
from tp.data.config import TokenizerConfig
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.models import hub
from tp.models.adapters import EXPERTS, Adapter, adaptable
from tp.models.config import OverridesModel
from tp.models.layout import Layout
from tp.plan.choice import AUTO, AutoCount, AutoFlag, pins, resolve_auto
from tp.plan.workload import Workload

_Beta = Annotated[float, Field(ge=0, lt=1)]
Module = Literal["q_proj", "q_b_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "experts"]
_MEGATRON, _PEFT = "policy.megatron_cfg.optimizer", "policy.megatron_cfg.peft"
_EXPERT_RANK_MULTIPLE = 8
"""A grouped product takes rows of a multiple of 16 bytes."""
_LARGE_HIDDEN = 512
"""Narrower models are toys, which take higher learning rates."""


class AdamConfig(Section):
    lr: float = setting(5e-6, "Peak learning rate.", ge=0, le=1, often=True, also=[f"{_MEGATRON}.lr"])
    weight_decay: float = setting(
        0.01, "Decoupled weight decay. Norms and biases have none.", ge=0, also=[f"{_MEGATRON}.weight_decay"]
    )
    betas: tuple[_Beta, _Beta] = setting((0.9, 0.999), "Decay rates of Adam's two moments.")
    eps: float = setting(1e-8, "Added to Adam's denominator.", gt=0, also=[f"{_MEGATRON}.adam_eps"])

    def check(self, context: Context) -> Iterable[Finding]:
        if self.lr < 1e-9:
            yield Finding("lr", f"at {self.lr:g} the weights will not change; raise it", warning=True)
        if self.eps > 1e-3:
            yield Finding("eps", "is larger than most gradients, so it slows all learning; 1e-8 is usual", warning=True)
        if self.weight_decay > 1:
            yield Finding("weight_decay", f"{self.weight_decay:g} is very strong; 0 to 0.1 is usual", warning=True)


class OptimizerConfig(Section):
    kwargs: AdamConfig = AdamConfig()


class ScheduleConfig(Section):
    lr_warmup_iters: int = setting(0, "Steps over which the learning rate rises to its peak.", ge=0)
    lr_warmup_init: float = setting(0.0, "Learning rate that the warm-up rises from.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate falls after the warm-up."
    )
    lr_decay_iters: int | None = setting(None, "Step at which the decay ends; null is the last step.", ge=1)
    min_lr: float = setting(0.0, "Learning rate that the decay ends at.", ge=0, also=[f"{_MEGATRON}.min_lr"])

    def check(self, context: Context) -> Iterable[Finding]:
        if self.lr_decay_style == "constant" and "lr_decay_style" not in self.model_fields_set:
            for key in [key for key in ("lr_decay_iters", "min_lr") if getattr(self, key)]:
                yield Finding(key, "does nothing, since the learning rate is constant; set lr_decay_style", True)
        if self.lr_decay_style != "constant" and (self.lr_decay_iters or math.inf) <= self.lr_warmup_iters:
            yield Finding("lr_decay_iters", "is over when the warm-up is, so the rate drops at once; raise it", True)


class MegatronConfig(Section):
    tensor_model_parallel_size: AutoCount = setting(AUTO, "Ranks that share each layer (TP).")
    pipeline_model_parallel_size: AutoCount = setting(AUTO, "Stages that the layers are cut into (PP).")
    expert_model_parallel_size: AutoCount = setting(AUTO, "Ranks of a stage that divide the experts among them (EP).")
    context_parallel_size: AutoCount = setting(AUTO, "Ranks that divide each micro-batch's tokens among them (CP).")
    num_layers_in_first_pipeline_stage: int | None = setting(None, "Layers on the first stage; null is even.", ge=1)
    num_layers_in_last_pipeline_stage: int | None = setting(None, "Layers on the last stage; null is even.", ge=1)
    sequence_parallel: AutoFlag = setting(
        AUTO, "Split the tokens over the TP ranks between layers, to save memory. A model with experts always does."
    )
    activation_checkpointing: AutoFlag = setting(AUTO, "Recompute each layer in the backward pass, to save memory.")
    scheduler: ScheduleConfig = ScheduleConfig()

    def layout(self, devices: int) -> Layout:
        tp, pp = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        stages = self.num_layers_in_first_pipeline_stage, self.num_layers_in_last_pipeline_stage
        cp = self.context_parallel_size
        return Layout(tp, pp, devices // (tp * pp * cp), self.expert_model_parallel_size, *stages, cp=cp)

    def faults(self, model: ModelShape | None, devices: int | None) -> Iterator[tuple[str, str]]:
        """Why the sizes that are set are impossible, as (key, message), as far as model and devices are known."""
        layout = resolve_auto(self).layout(devices or 1)
        tp = layout.tp
        pp = layout.pp
        ep = layout.ep
        tp_key, pp_key, ep_key = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
        cp_key = "context_parallel_size"
        products = [(tp_key if tp > 1 else pp_key, f"TP {tp}", tp), (ep_key, f"EP {ep}", ep)]
        for key, name, size in [*products, (cp_key, f"TP {tp} × CP {layout.cp}", tp * layout.cp)]:
            if devices is not None and devices % (size * pp):
                need = f"{name} × PP {pp} needs a multiple of {size * pp} devices"
                yield key, f"{need}, and the profile has {devices}; lower them or choose a larger profile"
                break
        if model is None:
            return
        if tp not in (sizes := model.tensor_parallel_sizes):
            yield tp_key, f"TP {tp} does not divide this model's heads; choose from {sizes}"
        elif not model.allows_cp(tp, layout.cp):
            allowed = [size for size in range(1, 129) if model.allows_cp(tp, size)]
            yield cp_key, f"TP {tp} × CP {layout.cp} does not divide this model's heads; choose CP from {allowed}"
        if (experts := model.divisible_experts) % ep:
            has = f"{experts} experts" if model.experts else "no experts"
            yield ep_key, f"EP {ep} does not suit a model with {has}; choose a divisor of {experts}"
        if pp > model.layers:
            yield pp_key, f"PP {pp} is more than this model's {model.layers} layers; lower it"
        elif not layout.cuts(model.layers):
            key = f"num_layers_in_{'first' if layout.first_stage_layers else 'last'}_pipeline_stage"
            fix = "change it" if "pp" in dict(pins(self)) else f"set {pp_key} too"
            yield key, f"does not cut this model's {model.layers} layers into {pp} stages; {fix}, or set it to null"


class PackingConfig(Section):
    train_mb_tokens: AutoCount = setting(
        AUTO, "Tokens in one micro-batch. A longer sequence has a micro-batch to itself."
    )


class LoraConfig(Section):
    enabled: bool = setting(False, "Train a LoRA adapter, and leave the model as it is.", also=[f"{_PEFT}.enabled"])
    dim: int = setting(8, "The adapter's rank.", ge=1, le=512, also=[f"{_PEFT}.dim"])
    alpha: float = setting(32.0, "The adapter's output is scaled by alpha / dim.", gt=0, also=[f"{_PEFT}.alpha"])
    dropout: float = setting(0.0, "Dropout on the adapter's inputs.", ge=0, lt=1, also=[f"{_PEFT}.dropout"])
    target_modules: list[Module] = setting(
        [], "The modules that get an adapter; empty is all but experts.", also=[f"{_PEFT}.target_modules"]
    )

    def check(self, context: Context) -> Iterable[Finding]:
        yield from unused_while_off(self)
        if self.enabled and self.alpha / self.dim < 0.02:
            yield Finding(
                "alpha", f"scales the adapter by {self.alpha / self.dim:.2g}, so it hardly learns; raise it", True
            )
        if self.enabled and EXPERTS in self.target_modules and self.dim % _EXPERT_RANK_MULTIPLE:
            yield Finding("dim", f"an adapter on experts needs a multiple of {_EXPERT_RANK_MULTIPLE}; choose one")

    def adapter(self, model: ModelShape) -> Adapter | None:
        if not self.enabled:
            return None
        return Adapter(self.dim, self.alpha, tuple(dict.fromkeys(self.target_modules)) or adaptable(model))


class PolicyConfig(OverridesModel):
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "bfloat16 keeps float32 master weights. auto is bfloat16 on a GPU and float32 on a CPU."
    )
    max_total_sequence_length: int = setting(1024, "Most tokens in a prompt and its response.", ge=2, often=True)
    max_grad_norm: float | None = setting(
        1.0, "Gradients are scaled down to this norm; null turns that off.", gt=0, also=[f"{_MEGATRON}.clip_grad"]
    )
    logprob_chunk_size: int = setting(1024, "Tokens whose logits are computed at one time.", ge=1)
    optimizer: OptimizerConfig = OptimizerConfig()
    sequence_packing: PackingConfig = PackingConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()
    lora_cfg: LoraConfig = LoraConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        schedule, peak = self.megatron_cfg.scheduler, self.optimizer.kwargs.lr
        for key in ("lr_warmup_init", "min_lr"):
            if getattr(schedule, key) > peak:
                yield Finding(f"megatron_cfg.scheduler.{key}", f"is above the learning rate {peak:g}; lower it")
        try:
            wrong_overrides = self.override_findings(context)
            yield from wrong_overrides
            model = None if wrong_overrides else self.known_shape(context)
            if self.model_revision and hub.local_folder(self.model_name, context):
                yield Finding("model_revision", "is for a model on Hugging Face, and this one is a folder; remove it")
        except InputError as error:
            yield Finding("model_name", str(error))
            model = None
        is_large = model is not None and model.hidden >= _LARGE_HIDDEN
        if is_large and peak >= (highest := 1e-2 if self.lora_cfg.enabled else 1e-3):
            message = f"{peak:g} will wreck a pretrained model; stay well below {highest:g}"
            yield Finding("optimizer.kwargs.lr", message, warning=True)
        yield from self.tokenizer.check_model(self.model_name, context)
        for key, message in self.megatron_cfg.faults(model, context.devices and context.devices - context.samplers):
            yield Finding(f"megatron_cfg.{key}", message)
        if model and self.lora_cfg.enabled:
            modules = [*adaptable(model), *([EXPERTS] if model.experts else [])]
            if absent := ", ".join(sorted(set(self.lora_cfg.target_modules) - set(modules))):
                message = f"{absent} cannot take an adapter here; choose from {', '.join(modules)}"
                yield Finding("lora_cfg.target_modules", message)

    def for_other_model(self, learning_rate: float) -> "PolicyConfig":
        """A model beside the policy has its settings, but no adapter, and a peak learning rate of its own."""
        schedule = self.megatron_cfg.scheduler
        floors = {
            "lr_warmup_init": min(schedule.lr_warmup_init, learning_rate),
            "min_lr": min(schedule.min_lr, learning_rate),
        }
        changes = {
            "optimizer": OptimizerConfig(kwargs=self.optimizer.kwargs.model_copy(update={"lr": learning_rate})),
            "megatron_cfg": self.megatron_cfg.model_copy(update={"scheduler": schedule.model_copy(update=floors)}),
            "lora_cfg": LoraConfig(),
        }
        return self.model_copy(update=changes)

    def workload(self, shape: ModelShape) -> Workload:
        """What these settings decide of it. The method's requirements give the rest."""
        parallel = self.megatron_cfg
        return Workload(
            shape=shape,
            length=self.max_total_sequence_length,
            precision=self.precision,
            chunk=self.logprob_chunk_size,
            adapter=self.lora_cfg.adapter(shape),
            adapter_dropout=self.lora_cfg.dropout,
            pins=dict(pins(self)),
            stage_layers=(parallel.num_layers_in_first_pipeline_stage, parallel.num_layers_in_last_pipeline_stage),
        )

    def miniature(self) -> dict[str, Any]:
        return {"precision": "auto", "logprob_chunk_size": 128, "hf_config_overrides": {}}

    def fetch(self, context: Context) -> None:
        hub.fetch_model(self.model_name, context)
        hub.fetch_tokenizer(self.tokenizer.name or self.model_name, context)
