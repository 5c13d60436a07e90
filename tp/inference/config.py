"""The sampler's settings, under NeMo-RL's key names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from tp.config import vllm_kwargs
from tp.config.schema import Context, Finding, Section, setting
from tp.plan.choice import AUTO, AutoCount, AutoFlag, AutoShare

_OF_CUDA_GRAPHS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "compilation_config")


class VllmConfig(Section):
    tensor_parallel_size: AutoCount = setting(AUTO, "Ranks that share one copy of the model in vLLM.")
    gpu_memory_utilization: AutoShare = setting(AUTO, "Share of each GPU that vLLM holds while it samples.")
    enforce_eager: bool = setting(False, "Turn off vLLM's CUDA graphs, which start slowly and sample faster.")

    def engine_options(self) -> dict[str, Any]:
        """More arguments for vLLM's engine, from the keys that a method adds."""
        return {}


class GenerationConfig(Section):
    max_new_tokens: int | None = setting(
        None, "Most tokens in a response; null allows all that max_total_sequence_length leaves.", ge=1, often=True
    )
    temperature: float = setting(1.0, "Sampling temperature. The trainer uses the same.", ge=0.01, often=True)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that add up to this probability.", gt=0, le=1)
    top_k: int | None = setting(None, "Sample among this many likeliest tokens.", ge=1)
    val_temperature: float = setting(0.0, "Temperature in validation; 0 takes the likeliest token.", ge=0)
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = setting(
        None, "A response ends with the first of these that it holds."
    )
    stop_token_ids: list[Annotated[int, Field(ge=0)]] | None = setting(
        None, "Tokens that end a response, besides the model's own end tokens."
    )
    offload_optimizer: AutoFlag = setting(AUTO, "Keep the optimizer's state in host memory while vLLM samples.")
    max_logprob_gap: Annotated[float, Field(gt=0)] | Literal["auto"] | None = setting(
        AUTO,
        "The run stops where vLLM's and the trainer's log-probs differ by more on average, besides what staleness "
        "explains. auto goes by precision, experts and temperature; null never stops it.",
    )
    vllm_cfg: VllmConfig = VllmConfig()
    vllm_kwargs: dict[str, Any] = setting(
        {}, "More arguments for vLLM's engine, such as max_num_seqs. Those that tp must set itself are refused."
    )

    def check(self, context: Context) -> Iterable[Finding]:
        for finding in self._check_vllm_kwargs(context):
            yield replace(finding, key=f"vllm_kwargs.{finding.key}")

    def _check_vllm_kwargs(self, context: Context) -> Iterable[Finding]:
        yield from vllm_kwargs.faults(self.vllm_kwargs)
        for name in self.vllm_kwargs:
            if name in self.vllm_cfg.engine_options() and not vllm_kwargs.refusal(name):
                yield Finding(name, "this method derives it from a key of its own; set that instead")
            if name in _OF_CUDA_GRAPHS and (self.vllm_cfg.enforce_eager or context.device == "cpu"):
                yield Finding(name, "vLLM compiles nothing with enforce_eager or on a CPU; remove it", warning=True)
            if name in ("kv_cache_memory_bytes", "num_gpu_blocks_override") and context.device == "cuda":
                message = "overrules vllm_cfg.gpu_memory_utilization, by which tp plans; check that the cache fits"
                yield Finding(name, message, warning=True)

    def miniature(self) -> dict[str, Any]:
        """vLLM's arguments are for the real model and device."""
        return {"max_new_tokens": min(16, self.max_new_tokens or 16), "vllm_kwargs": {}}
