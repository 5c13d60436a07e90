"""The settings that may be ``auto``, and how the planner's choice takes their place in a config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field

from tp.config.incomplete import known_values
from tp.config.schema import Section

_S = TypeVar("_S", bound=Section)
AUTO = "auto"

if TYPE_CHECKING:  # whatever computes with these reads them from a section with no auto left
    AutoCount = int
    AutoShare = float
    AutoFlag = bool
else:
    AutoCount = Annotated[int, Field(ge=1)] | Literal["auto"]
    AutoShare = Annotated[float, Field(gt=0, le=1)] | Literal["auto"]
    AutoFlag = bool | Literal["auto"]

KEYS = {
    "tp": "megatron_cfg.tensor_model_parallel_size",
    "pp": "megatron_cfg.pipeline_model_parallel_size",
    "ep": "megatron_cfg.expert_model_parallel_size",
    "cp": "megatron_cfg.context_parallel_size",
    "sequence_parallel": "megatron_cfg.sequence_parallel",
    "recompute": "megatron_cfg.activation_checkpointing",
    "tokens": "sequence_packing.train_mb_tokens",
    "vllm_tp": "generation.vllm_cfg.tensor_parallel_size",
    "vllm_share": "generation.vllm_cfg.gpu_memory_utilization",
    "offload": "generation.offload_optimizer",
}
"""Each field of `Choice`, and its key under ``policy``."""
_FIELDS = {key.rpartition(".")[2]: field for field, key in KEYS.items()}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A value for each setting that may be ``auto``. The defaults are plain data parallelism."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    recompute: bool = False
    tokens: int = 1024
    vllm_tp: int = 1
    vllm_share: float = 0.6
    offload: bool = False


_PLAIN = Choice()


def resolve_auto(section: _S, choice: Choice = _PLAIN) -> _S:
    """A copy in which the choice stands wherever ``auto`` stood, at any depth."""
    changes: dict[str, Any] = {}
    for name, value in known_values(section).items():
        if isinstance(value, Section):
            changes[name] = resolve_auto(value, choice)
        elif name in _FIELDS and value == AUTO:
            changes[name] = getattr(choice, _FIELDS[name])
    return section.model_copy(update=changes)


def pins(section: Section) -> Iterator[tuple[str, Any]]:
    """The fields of `Choice` that this section does not leave to the planner."""
    for name, value in section:
        if isinstance(value, Section) and name in ("megatron_cfg", "sequence_packing", "generation", "vllm_cfg"):
            yield from pins(value)
        elif name in _FIELDS and value != AUTO:
            yield _FIELDS[name], value
