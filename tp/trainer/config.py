"""The trainer's settings, under NeMo-RL's key names."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from tp.config.schema import Context, Finding, Section, setting
from tp.data.config import TokenizerConfig
from tp.errors import InputError
from tp.plan import hub
from tp.plan.layout import Layout
from tp.plan.shapes import known_shape

_Beta = Annotated[float, Field(ge=0, lt=1)]
_MEGATRON = "policy.megatron_cfg.optimizer"


class AdamConfig(Section):
    lr: float = setting(5e-6, "Peak learning rate.", ge=0, le=1, often=True, also=[f"{_MEGATRON}.lr"])
    weight_decay: float = setting(
        0.01, "Decoupled weight decay. Norms and biases have none.", ge=0, also=[f"{_MEGATRON}.weight_decay"]
    )
    betas: tuple[_Beta, _Beta] = setting((0.9, 0.999), "Decay rates of Adam's two moments.")
    eps: float = setting(1e-8, "Added to Adam's denominator.", gt=0, also=[f"{_MEGATRON}.adam_eps"])


class OptimizerConfig(Section):
    kwargs: AdamConfig = AdamConfig()


class ScheduleConfig(Section):
    lr_warmup_iters: int = setting(0, "Steps over which the learning rate rises to its peak.", ge=0)
    lr_warmup_init: float = setting(0.0, "Learning rate that the warm-up rises from.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine"] = setting("constant", "How it falls after the warm-up.")
    lr_decay_iters: int | None = setting(None, "Step at which the decay ends; null is the last step.", ge=1)
    min_lr: float = setting(0.0, "Learning rate that the decay ends at.", ge=0, also=[f"{_MEGATRON}.min_lr"])


class MegatronConfig(Section):
    tensor_model_parallel_size: int = setting(1, "Ranks that share each layer (TP).", ge=1)
    pipeline_model_parallel_size: int = setting(1, "Stages that the layers are cut into (PP).", ge=1)
    activation_checkpointing: bool = setting(False, "Recompute each layer in the backward pass, to save memory.")
    scheduler: ScheduleConfig = ScheduleConfig()


class PackingConfig(Section):
    train_mb_tokens: int = setting(
        4096, "Tokens in one micro-batch. A longer sequence has a micro-batch to itself.", ge=1
    )


class PolicyConfig(Section):
    model_name: str = setting(..., "A Hugging Face model id, or a folder with safetensors.", min_length=1, often=True)
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "bfloat16 keeps float32 master weights. auto is bfloat16 on a GPU and float32 on a CPU."
    )
    max_total_sequence_length: int = setting(1024, "Most tokens in a prompt and its response.", ge=2, often=True)
    max_grad_norm: float | None = setting(
        1.0, "Gradients are scaled down to this norm; null turns that off.", gt=0, also=[f"{_MEGATRON}.clip_grad"]
    )
    logprob_chunk_size: int = setting(1024, "Tokens whose logits exist at one time.", ge=1)
    optimizer: OptimizerConfig = OptimizerConfig()
    sequence_packing: PackingConfig = PackingConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()

    def layout(self, devices: int) -> Layout:
        tp, pp = self.megatron_cfg.tensor_model_parallel_size, self.megatron_cfg.pipeline_model_parallel_size
        return Layout(tp=tp, pp=pp, dp=devices // (tp * pp))

    def check(self, context: Context) -> Iterable[Finding]:
        tp, pp = self.megatron_cfg.tensor_model_parallel_size, self.megatron_cfg.pipeline_model_parallel_size
        tp_key, pp_key = (f"megatron_cfg.{kind}_model_parallel_size" for kind in ("tensor", "pipeline"))
        if context.devices is not None and context.devices % (tp * pp):
            yield Finding(
                tp_key if tp > 1 else pp_key,
                f"TP {tp} × PP {pp} needs a multiple of {tp * pp} devices, and the profile has {context.devices}; "
                "lower them or choose a larger profile",
            )
        schedule, peak = self.megatron_cfg.scheduler, self.optimizer.kwargs.lr
        for key in ("lr_warmup_init", "min_lr"):
            if getattr(schedule, key) > peak:
                yield Finding(f"megatron_cfg.scheduler.{key}", f"is above the learning rate {peak:g}; lower it")
        try:
            shape = known_shape(self.model_name, context)
        except InputError as error:
            yield Finding("model_name", str(error))
            return
        if shape is None:
            return
        if tp not in (sizes := shape.tensor_parallel_sizes()):
            yield Finding(tp_key, f"TP {tp} does not divide this model's heads; choose from {sizes}")
        if pp > shape.layers:
            yield Finding(pp_key, f"PP {pp} is more than this model's {shape.layers} layers; lower it")

    def fetch(self, context: Context) -> None:
        hub.fetch_model(self.model_name, context)
        hub.fetch_tokenizer(self.tokenizer.name or self.model_name, context)
