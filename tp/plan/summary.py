"""A plan as plain data: what `tp plan --json` prints, and what a run keeps."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tp.models.layout import Layout
from tp.plan.choice import KEYS
from tp.plan.memory import PARTS, Parts
from tp.plan.search import COMFORTABLE, Option, Plan, judge
from tp.plan.workload import GIB

_RUNNERS_UP = 6


def summarise(plan: Plan) -> dict[str, Any]:
    """In ``memory_gib`` each part has its largest size in any phase, and ``total`` is the fullest phase."""
    memory_model, (stage, phases) = plan.memory_model, plan.fullest
    samples = memory_model.work.new_tokens is not None
    largest = {part: max(parts.get(part, 0) for parts in phases.values()) for part in PARTS}
    keys = {field: key for field, key in KEYS.items() if samples or not key.startswith("generation.")}
    return {
        "parameters": memory_model.counts.parameters,
        "trained_parameters": memory_model.counts.trained,
        "verdict": plan.verdict,
        "layout": _sizes(plan.best.layout),
        "settings": {f"policy.{key}": getattr(plan.best.choice, field) for field, key in keys.items()},
        "pinned": [f"policy.{key}" for field, key in keys.items() if field in memory_model.work.pins],
        "device_memory_gib": memory_model.hardware.memory and gib(memory_model.hardware.memory),
        "memory_gib": _in_gib(largest) | {"total": gib(plan.best.peak)},
        "stage": stage,
        "phases": {name: _in_gib(parts) for name, parts in phases.items()},
        "checkpoint_gib": gib(checkpoint_bytes(plan)),
        "runners_up": [
            {"layout": _sizes(other.layout), "memory_gib": gib(other.peak), "reason": _why_not(other, plan)}
            for other in _runners_up(plan)
        ],
    }


def kept(plan: Plan) -> dict[str, Any]:
    """The part that goes into a run's record."""
    return {"choice": asdict(plan.best.choice), "layout": _sizes(plan.best.layout), "memory_gib": gib(plan.best.peak)}


def checkpoint_bytes(plan: Plan) -> int:
    """Master weights and Adam's two moments, in float32."""
    return 12 * plan.memory_model.trained_parameters


def in_words(layout: Mapping[str, int]) -> str:
    sizes = _shown(layout)
    grid = " × ".join(f"{name.upper()} {layout[name]}" for name in ("tp", "cp", "pp", "dp") if name in sizes)
    return f"{grid}, EP {layout['ep']}" if layout["ep"] > 1 else grid


def _runners_up(plan: Plan) -> list[Option]:
    """The next best, and the nearest that do not fit."""
    hardware = plan.memory_model.hardware
    misfits = [one for one in plan.others if judge(one, hardware) != "fits"][:2]
    return [one for one in plan.others if one not in misfits][: _RUNNERS_UP - len(misfits)] + misfits


def _why_not(other: Option, plan: Plan) -> str:
    verdict = judge(other, plan.memory_model.hardware)
    best = plan.best
    if verdict == "too large":
        return other.obstacle or "does not fit"
    if verdict == "close":
        return f"leaves less than {1 - COMFORTABLE:.0%} free"
    ours, theirs = best.choice, other.choice
    causes = {
        "it must recompute": theirs.recompute > ours.recompute,
        "smaller micro-batches": theirs.tokens < ours.tokens and theirs.pp <= ours.pp,
        "more traffic inside layers": theirs.tp > ours.tp,
        "a longer pipeline": theirs.pp > ours.pp,
        "more traffic around attention": theirs.cp > ours.cp,
        "more traffic between experts": theirs.ep > ours.ep,
        "more gradients to add up and exchange": theirs.tp * theirs.pp < ours.tp * ours.pp or theirs.ep < ours.ep,
        "it must offload the optimizer": theirs.offload > ours.offload,
    }
    named = ", ".join(cause for cause, holds in causes.items() if holds)
    slower = f"about {max(0.01, other.seconds / best.seconds - 1):.0%} slower"
    return f"{slower}: {named}" if named else slower


def _sizes(layout: Layout) -> dict[str, int]:
    return _shown(vars(layout))


def _shown(layout: Mapping[str, int]) -> dict[str, int]:
    """CP only where it is used."""
    names = ("tp", "pp", "dp", "ep", "cp") if layout.get("cp", 1) > 1 else ("tp", "pp", "dp", "ep")
    return {name: layout[name] for name in names}


def _in_gib(parts: Parts) -> dict[str, float]:
    return {part: gib(parts.get(part, 0)) for part in PARTS} | {"total": gib(sum(parts.values()))}


def gib(size: float) -> float:
    """Six figures, which a tiny model needs too."""
    return float(f"{size / GIB:.6g}")
