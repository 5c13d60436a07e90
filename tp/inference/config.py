"""The sampler's settings, under NeMo-RL's key names."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tp.config.schema import Section, setting
from tp.plan.choice import AUTO, AutoCount, AutoFlag, AutoShare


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

    def miniature(self) -> dict[str, Any]:
        return {"max_new_tokens": min(16, self.max_new_tokens or 16)}
