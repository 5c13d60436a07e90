"""What the planner is asked: a job's needs, and the hardware that it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tp.extend.family import ModelShape
from tp.models.adapters import Adapter
from tp.models.layout import Layout
from tp.plan.choice import Choice

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a plugin for tp 0.1.0 returns from its config's ``demand()``. `tp.Requirements` has taken its place."""

    samples: int = 512
    together: int = 1
    reference: bool = False
    steps: int = 1_000_000


@dataclass(frozen=True)
class PlannedModel:
    """A model beside the policy and its reference."""

    shape: ModelShape
    trained: bool


@dataclass(frozen=True, kw_only=True)
class Workload:
    shape: ModelShape
    length: int
    samples: int = 512
    """Sequences that are trained in one step."""
    together: int = 1
    """Sequences that must share a micro-batch."""
    reference: bool = False
    others: Mapping[str, PlannedModel] = field(default_factory=dict)
    new_tokens: int | None = None
    """The longest response, or None where nothing is sampled."""
    precision: str = "auto"
    chunk: int = 1024
    """Tokens whose logits are computed at one time."""
    adapter: Adapter | None = None
    adapter_dropout: float = 0.0
    pins: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Choice` that are given."""
    stage_layers: tuple[int | None, int | None] = (None, None)
    """Layers on the first and on the last stage, where given."""

    def layout(self, choice: Choice, devices: int) -> Layout:
        replicas = devices // (choice.tp * choice.pp * choice.cp)
        return Layout(choice.tp, choice.pp, replicas, choice.ep, *self.stage_layers, cp=choice.cp)

    @property
    def sampler_has_adapter(self) -> bool:
        """Otherwise vLLM gets whole weights at each update."""
        return self.adapter is not None and not self.adapter.has_experts


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: Literal["cuda", "cpu"]
    devices: int
    """The trainer's."""
    per_node: int
    memory: float | None
    """Bytes for each rank. Only on a CPU may it be unknown."""
    host_memory: float | None = None
    """Bytes of RAM for each GPU, where known."""
    samplers: int = 0
    """The devices of a separate rollout pool."""

    @property
    def engines(self) -> int:
        """The devices that run vLLM."""
        return self.samplers or self.devices

    @property
    def gpu(self) -> bool:
        return self.device == "cuda"

    def width(self, precision: str) -> int:
        """Bytes of a weight or an activation."""
        return 2 if precision == "bfloat16" or (precision == "auto" and self.gpu) else 4
