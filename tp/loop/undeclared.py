"""Methods written for tp 0.1.0, whose configs are plain sections and declare no requirements."""

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from tp.config.schema import Section
from tp.config.validation import sections
from tp.loop.config import LoopConfig
from tp.loop.method import MethodConfig, Requirements
from tp.plan.workload import Demand
from tp.trainer.config import PolicyConfig


@runtime_checkable
class _HasDemand(Protocol):
    def demand(self) -> Demand: ...


class _Demanding(MethodConfig):
    policy: Any
    data: Any = None
    checkpointing: Any
    loop: LoopConfig
    original: Any

    def requirements(self) -> Requirements:
        demand: Demand = self.original.demand()
        return Requirements(
            loop=self.loop, samples=demand.samples, together=demand.together, reference=demand.reference
        )


class UndeclaredMethod(_Demanding):
    """Only its loop knows whether it takes a reference model, so the plan leaves room for one where it can."""

    def requirements(self) -> Requirements:
        return Requirements(loop=self.loop, samples=Demand().samples, reference=True)

    def without_reference(self) -> Requirements:
        return replace(self.requirements(), reference=False)


def as_method(config: Section) -> MethodConfig | None:
    """None for a method that does not run on tp's trainer."""
    if isinstance(config, MethodConfig) and type(config).demand is MethodConfig.demand:
        return config
    own: dict[Any, Any] = {key[0]: section for key, section in sections(config) if len(key) == 1}
    if not isinstance(own.get("policy"), PolicyConfig):
        return None
    loop = next((section for section in own.values() if isinstance(section, LoopConfig)), LoopConfig())
    shared = {name: own[name] for name in ("policy", "data", "checkpointing") if name in own}
    view = _Demanding if isinstance(config, _HasDemand) else UndeclaredMethod
    return view.model_construct(loop=loop, original=config, **shared)
