"""Tries every layout that a job's pins allow, and picks the cheapest that fits with headroom."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, floor, gcd, inf
from typing import Any, Literal

from tp.extend.experts import Experts
from tp.models.layout import Layout
from tp.plan import cost
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel, Parts
from tp.plan.parameters import ParameterCount, Stage
from tp.plan.workload import Hardware, Workload

COMFORTABLE, HOPELESS = 0.85, 1.05
"""Shares of a device's memory. Between them the estimate's error decides."""
Verdict = Literal["fits", "close", "too large"]

_BUDGETS = (16384, 8192, 4096, 2048, 1024)
_MOST_STAGES = 32
_SHORTEST_STRETCH = 8192
"""Tokens of one sequence for each CP rank. With fewer, the planner does not try CP."""
_LEAST_CACHE = 0.15  # of the device, where there is room: validation and vLLM's own estimates may need more than a step
_NODES = (*range(2, 9), 10, 12, 16, 24, 32, 48, 64, 128)


@dataclass(frozen=True)
class Option:
    """One way to run the job."""

    choice: Choice
    layout: Layout
    peak: float
    """Bytes on the fullest rank, in the fullest phase."""
    seconds: float = 0.0
    obstacle: str = ""
    """Why it cannot run, apart from the device's memory."""
    resident: float = 0.0
    """The part of the peak that no short sequence makes smaller."""


@dataclass(frozen=True)
class Plan:
    memory_model: MemoryModel
    best: Option
    """Where nothing fits, the smallest."""
    others: list[Option]
    """The best option of each other layout, in the order of merit."""

    @property
    def verdict(self) -> Verdict:
        return judge(self.best, self.memory_model.hardware)

    @cached_property
    def fullest(self) -> tuple[int, dict[str, Parts]]:
        """The pipeline stage that needs the most memory, and its phases."""
        choice, layout = self.best.choice, self.best.layout
        stages = [
            (one.number, self.memory_model.phases(choice, layout, one))
            for one in fullest_stages(self.memory_model, layout)
        ]
        return max(stages, key=lambda stage: max(map(_total, stage[1].values())))


def judge(option: Option, hardware: Hardware) -> Verdict:
    memory = hardware.memory or inf
    if option.obstacle or option.resident > memory or option.peak > HOPELESS * memory:
        return "too large"
    return "close" if option.peak > COMFORTABLE * memory else "fits"


def plan(work: Workload, hardware: Hardware) -> Plan | None:
    """None where the pins allow no layout at all."""
    memory_model = MemoryModel(work, hardware, ParameterCount(work.shape, work.adapter))
    options = sorted(
        (_Fitting(memory_model, choice).best() for choice in _layouts(work, hardware)), key=_merit(hardware)
    )
    return Plan(memory_model, options[0], options[1:]) if options else None


def fewest_devices(work: Workload, hardware: Hardware, node: int) -> int | None:
    """The smallest job on nodes of that many devices that fits with headroom."""
    counts = ParameterCount(work.shape, work.adapter)
    for count in (*(part for part in range(1, node + 1) if node % part == 0), *(node * nodes for nodes in _NODES)):
        tried = replace(hardware, devices=count, per_node=min(count, node), samplers=hardware.samplers and count)
        memory_model = MemoryModel(work, tried, counts)
        if any(_Fitting(memory_model, choice).may_fit() for choice in _layouts(work, tried)):
            return count
    return None


def _layouts(work: Workload, hardware: Hardware) -> Iterator[Choice]:
    """TP stays inside a node. On a CPU nothing is cut unless it is pinned."""
    model, devices = work.shape, hardware.devices
    sizes, experts = model.tensor_parallel_sizes, model.divisible_experts
    longest = work.together * work.length
    free = {
        "tp": [size for size in sizes if min(hardware.per_node, devices) % size == 0],
        "pp": [size for size in range(1, _MOST_STAGES + 1) if devices % size == 0],
        "ep": [size for size in range(1, experts + 1) if experts % size == 0],
        "cp": [1, *(size for size in range(2, longest // _SHORTEST_STRETCH + 1) if devices % size == 0)],
    }
    for tp, pp, ep, cp in product(*(_values(work, hardware, name, values) for name, values in free.items())):
        fills_devices = devices % (tp * pp * cp) == 0 and devices % (ep * pp) == 0
        if fills_devices and tp in sizes and experts % ep == 0 and model.allows_cp(tp, cp):
            split = tp > 1 and (hardware.gpu or model.experts is not None)
            choice = Choice(**{"tp": tp, "pp": pp, "ep": ep, "cp": cp, "sequence_parallel": split, **work.pins})
            layout = work.layout(choice, devices)
            if layout.cuts(model.layers) and all(layout.suits_other_model(one.shape) for one in work.others.values()):
                yield choice


def _values(work: Workload, hardware: Hardware, name: str, free: Iterable[Any]) -> list[Any]:
    return [work.pins[name]] if name in work.pins else list(free) if hardware.gpu else [getattr(Choice, name)]


def fullest_stages(memory_model: MemoryModel, layout: Layout) -> list[Stage]:
    """Those that can be the fullest. Of middle ones with the same layers, the first has the most micro-batches."""
    counts = memory_model.counts
    if memory_model.work.others:
        return [counts.stage(layout, number) for number in range(layout.pp)]
    first_of_its_kind: dict[tuple[int, ...], int] = {}
    for number, kinds in list(enumerate(counts.kinds_by_stage(layout)))[1:-1]:
        first_of_its_kind.setdefault(kinds, number)
    return [counts.stage(layout, number) for number in sorted({0, *first_of_its_kind.values(), layout.pp - 1})]


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _merit(hardware: Hardware) -> Callable[[Option], tuple[bool, bool, float, float]]:
    def key(option: Option) -> tuple[bool, bool, float, float]:
        fits = judge(option, hardware) == "fits"
        return not fits, bool(option.obstacle), option.seconds if fits else option.peak, option.peak

    return key


class _Fitting:
    """The other settings, for one layout. Training and sampling take turns, so each is fitted on its own."""

    def __init__(self, memory_model: MemoryModel, choice: Choice) -> None:
        self._memory_model = memory_model
        self._choice = choice
        self._work = memory_model.work
        self._hardware = memory_model.hardware
        self._layout = memory_model.work.layout(choice, memory_model.hardware.devices)
        self._stages = fullest_stages(memory_model, self._layout)
        self._held = [memory_model.held(choice, self._layout, stage) for stage in self._stages]

    def may_fit(self) -> bool:
        room = COMFORTABLE * (self._hardware.memory or inf)
        return max(map(_total, self._held)) <= room and judge(self.best(), self._hardware) == "fits"

    def best(self) -> Option:
        merit = _merit(self._hardware)
        memory_model = self._memory_model
        option = min(self._training(), key=merit)
        if self._work.new_tokens is not None:
            sampling = min(self._sampling(option.choice), key=merit)
            option = replace(sampling, seconds=option.seconds + sampling.seconds)
        phases = (memory_model.phases(option.choice, self._layout, stage) for stage in self._stages)
        peak = max(_total(parts) for each in phases for parts in each.values())
        return replace(option, peak=peak, resident=max(map(_total, self._held)))

    def _values(self, name: str, free: Iterable[Any]) -> list[Any]:
        return _values(self._work, self._hardware, name, free)

    def _training(self) -> Iterator[Option]:
        memory_model, layout = self._memory_model, self._layout
        least = self._work.together * self._work.length
        budgets = [budget * layout.cp for budget in _BUDGETS if budget * layout.cp > least]
        if least >= _BUDGETS[-1]:
            budgets.append(least)
        for recompute, tokens in product(self._values("recompute", (False, True)), self._values("tokens", budgets)):
            choice = replace(self._choice, recompute=recompute, tokens=tokens)
            stages = zip(self._stages, self._held, strict=True)
            peak = max(_total(held) + _total(memory_model.passing(choice, layout, stage)) for stage, held in stages)
            yield Option(choice, layout, peak, cost.training_seconds(memory_model, choice, layout, self._stages))

    def _sampling(self, trained: Choice) -> Iterator[Option]:
        memory_model = self._memory_model
        model = self._work.shape
        hardware = self._hardware
        expert_widths = [block.ffn for block in model.blocks(Experts)]  # vLLM cuts each expert among its ranks
        whole = gcd(min(hardware.per_node, hardware.engines), hardware.engines, *expert_widths)
        sizes = [size for size in model.tensor_parallel_sizes if whole % size == 0]
        state = 0 if hardware.samplers else max(held["optimizer"] for held in self._held)
        for size, offload in product(self._values("vllm_tp", sizes), self._values("offload", (False, True))):
            choice = replace(trained, vllm_tp=size, offload=offload)
            if not hardware.gpu:
                yield Option(choice, self._layout, 0)
                continue
            idle = max(_total(memory_model.idle(choice, held)) for held in self._held)
            choice = (
                choice if "vllm_share" in self._work.pins else replace(choice, vllm_share=self._share(choice, idle))
            )
            engine = max(memory_model.sampling_room(choice) + memory_model.kv_cache(choice), memory_model.pushed)
            seconds = cost.sampling_seconds(memory_model, choice, state * offload)
            peak = idle + memory_model.vllm_weights(choice) + engine
            yield Option(choice, self._layout, peak, seconds, self._obstacle(choice, state * offload))

    def _share(self, choice: Choice, idle: float) -> float:
        """Room for the whole rollout at its full length, or what the trainer leaves, but at least one sequence."""
        memory_model = self._memory_model
        memory = self._hardware.memory or inf
        engine = memory_model.vllm_weights(choice) + memory_model.vllm_workspace(choice)
        sequence = memory_model.sequence_cache(choice)
        rollout = sequence * ceil(self._work.samples * choice.vllm_tp / self._hardware.engines)
        room = COMFORTABLE * memory - idle - (memory_model.sampling_room(choice) - memory_model.vllm_workspace(choice))
        wanted = room if self._hardware.samplers else min(engine + max(rollout, _LEAST_CACHE * memory), room)
        return min(1.0, max(floor(100 * wanted / memory), ceil(100 * (engine + sequence) / memory)) / 100)

    def _obstacle(self, choice: Choice, offloaded: float) -> str:
        memory_model = self._memory_model
        if "vllm_share" in self._work.pins and memory_model.vllm_room(choice) < memory_model.sequence_cache(choice):
            return f"a share of {choice.vllm_share:g} leaves vLLM no room for its weights and one sequence"
        parked = offloaded + (
            memory_model.vllm_weights(choice) if self._work.sampler_has_adapter and not self._hardware.samplers else 0
        )
        if parked > COMFORTABLE * (self._hardware.host_memory or inf):
            return "what would wait on the host is more than the profile's memory_per_device"
        return ""
