"""Whether an experiment fits a profile: its plan, and the refusals and warnings that follow from that."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tp.cluster.gpus import visible_gpus
from tp.cluster.profiles import Profile
from tp.cluster.site import mebibytes
from tp.config.node import printable
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.lab.resolve import Resolved
from tp.loop.undeclared import UndeclaredMethod, as_method
from tp.models.shapes import known_shape
from tp.plan.choice import KEYS, Choice
from tp.plan.search import Plan, fewest_devices, plan
from tp.plan.summary import checkpoint_bytes, in_words, kept
from tp.plan.workload import GIB, Hardware, Workload

_ASSUMED_SAVES = 10
"""Of a run that keeps every checkpoint."""
_plans: dict[str, Plan | None] = {}  # the variants of a sweep mostly share theirs


@dataclass(frozen=True)
class Fit:
    resolved: Resolved
    profile: Profile
    plan: Plan | None
    """None where too little is known here. The ranks then plan for themselves."""
    unknown: str = ""
    reference_in_doubt: bool = False
    """The method does not say whether it loads a reference model, and the plan has no room for one."""

    @property
    def record(self) -> dict[str, Any] | None:
        return kept(self.plan) if self.plan else None

    @property
    def choice(self) -> Choice:
        return self.plan.best.choice if self.plan else Choice()

    @property
    def refused(self) -> bool:
        return self.plan is not None and self.plan.verdict == "too large" and self.profile.device == "cuda"

    def check(self) -> list[str]:
        """Returns the warnings. A lack of RAM on a CPU is one of them, since not every site enforces the limit."""
        if self.plan is None:
            return []
        lines = list(self._waste(self.plan)) if self.profile.device == "cuda" else []
        if self.reference_in_doubt:
            method = self.resolved.recipe.name
            lines.append(
                f"{method} does not say whether it loads a reference model; if it does, it will stop at its start"
            )
        if self.plan.verdict != "fits":
            lines.append(self._shortfall(self.plan))
        if self.refused:
            raise InputError(printable(f"--profile {self.profile.spec}: {lines[-1]}"))
        return [printable(f"--profile {self.profile.spec}: warning: {line}") for line in lines]

    def disk_bytes(self) -> int:
        """The most that its checkpoints may take, where the data's length is not known."""
        if self.plan is None or (method := as_method(self.resolved.config)) is None:
            return 0
        with suppress(NotKnownYet):
            steps = method.requirements().loop.max_num_steps
            if method.checkpointing.keep_top_k is None:
                steps = min(steps, _ASSUMED_SAVES * method.checkpointing.save_period)
            return self.kept_bytes(steps)
        return 0

    def kept_bytes(self, steps: float, besides_best: int = 2) -> int:
        """Of the checkpoints that exist at one time: the best, and besides them the latest and one being written."""
        method = as_method(self.resolved.config)
        if self.plan is None or method is None or not method.checkpointing.enabled:
            return 0
        saving = method.checkpointing
        kept = math.ceil(steps / saving.save_period)
        if saving.keep_top_k is not None:
            kept = min(kept, max(1, saving.keep_top_k + besides_best))
        return kept * checkpoint_bytes(self.plan)

    def _shortfall(self, found: Plan) -> str:
        hardware = found.memory_model.hardware
        best = found.best
        name = self.resolved.config.policy.model_name
        decimals = 1 if best.peak < 10 * GIB else 0
        need = f"{name} needs about {best.peak / GIB:,.{decimals}f} GiB on each {'GPU' if hardware.gpu else 'rank'}"
        have = f"{(hardware.memory or 0) / GIB:.0f} GiB"
        if not hardware.gpu:
            return f"{need}, and the profile gives {have}; raise its memory_per_device, or choose a smaller model"
        problem = f"{need} of {have}, a close call" if found.verdict == "close" else f"{need}, which has {have}"
        return f"{best.obstacle or problem}; {self._remedy(found)}"

    def _remedy(self, found: Plan) -> str:
        work = found.memory_model.work
        hardware = found.memory_model.hardware
        name = self.profile.name
        node = hardware.per_node if self.profile.local else self.profile.site.devices_per_node
        fixes = []
        each = " for the trainer, and as many for rollouts" if hardware.samplers else ""
        if count := fewest_devices(work, hardware, node):
            fix = f"it takes {count} such GPUs" if self.profile.local else f"the smallest that fits is {name}:{count}"
            fixes.append(fix + each)
        if loosened := _loosened(work, hardware):
            fixes.append(f"it fits here with {loosened} at auto")
        elif not count and work.pins and (count := fewest_devices(_unpinned(work), hardware, node)):
            fixes.append(f"with {_keys(work.pins)} at auto it fits {name}:{count}{each}")
        if fixes:
            return ", or ".join(fixes)
        if work.new_tokens and fewest_devices(replace(work, new_tokens=None), replace(hardware, samplers=0), node):
            return "it can be trained, but not sampled: an engine of vLLM stays within one node; take a smaller model"
        return "no number of GPUs is enough; lower policy.max_total_sequence_length"

    def _waste(self, found: Plan) -> Iterator[str]:
        work = found.memory_model.work
        choice = found.best.choice
        layout = found.best.layout
        node = self.profile.devices_per_node
        for field, size in (("tp", choice.tp), ("vllm_tp", choice.vllm_tp)):
            if self.profile.nodes > 1 and node % size:
                yield f"policy.{KEYS[field]} {size} spans nodes of {node} GPUs, which is slow; set it to auto"
        rows = work.samples // work.together
        if rows < layout.dp:
            idle = f"a batch of {rows} leaves some replicas of {in_words(vars(layout))} with no work"
            yield f"{idle}; raise the batch size, or take fewer GPUs"


def fit(resolved: Resolved, profile: Profile) -> Fit:
    def unplanned(reason: str) -> Fit:
        return Fit(resolved, profile, None, reason)

    method = as_method(resolved.config)
    if method is None:
        return unplanned(f"{resolved.recipe.name} does not run on tp's trainer, whose memory alone tp knows")
    try:
        requirements = method.requirements()
        shapes = {}
        for role, name in requirements.model_names(method.policy).items():
            shape = known_shape(name, resolved.context, method.policy.overrides_for(name))
            if shape is None:
                return unplanned(f"the model {name} is not on this machine")
            shapes[role] = shape
        work = requirements.workload(method.policy, shapes.__getitem__)
    except NotKnownYet as error:
        return unplanned(f"the value of {error} is known only on the node; give it with -s")
    except InputError as error:  # past --no-validate
        return unplanned(str(error))
    hardware = _hardware(profile, resolved.context.samplers)
    if hardware.gpu and hardware.memory is None:
        return unplanned(f"the size of the GPUs is not known; set device_memory_gib in {profile.path}")
    found = _planned(work, hardware)
    if isinstance(method, UndeclaredMethod) and found and (found.verdict == "too large" or not hardware.gpu):
        found = _planned(replace(work, reference=False), hardware)
        return Fit(resolved, profile, found, reference_in_doubt=hardware.gpu and not work.adapter)
    if found is None and work.others and _planned(replace(work, others={}), hardware):
        unsuited = f"no layout of the policy also suits the {' and the '.join(work.others)}"
        raise InputError(f"--profile {profile.spec}: {unsuited}; set the parallel sizes to auto, or lower them")
    return Fit(resolved, profile, found, "no layout suits both the model and the parallel sizes that are set")


def _planned(work: Workload, hardware: Hardware) -> Plan | None:
    key = repr((work, hardware))
    if key not in _plans:
        _plans[key] = plan(work, hardware)
    return _plans[key]


def _hardware(profile: Profile, samplers: int) -> Hardware:
    site = profile.site
    host = mebibytes(site.memory_per_device) * 2**20 if site.memory_per_device else None
    cards = [gpu.memory_gib for gpu in visible_gpus()] if profile.local and not profile.allocated else []
    card = (site.device_memory_gib or min(cards, default=0)) * GIB or None
    memory = card if profile.device == "cuda" else host
    return Hardware(
        device=profile.device,
        devices=profile.devices - samplers,
        samplers=samplers,
        per_node=profile.devices_per_node,
        memory=memory,
        host_memory=host,
    )


def _loosened(work: Workload, hardware: Hardware) -> str | None:
    """The one pin that is in the way or, failing that, all of them."""
    for pin in work.pins:
        others = {field: value for field, value in work.pins.items() if field != pin}
        if _fits(replace(work, pins=others), hardware):
            return _keys([pin])
    if work.pins and _fits(_unpinned(work), hardware):
        return _keys(work.pins)
    return None


def _fits(work: Workload, hardware: Hardware) -> bool:
    found = plan(work, hardware)
    return found is not None and found.verdict == "fits"


def _unpinned(work: Workload) -> Workload:
    return replace(work, pins={}, stage_layers=(None, None))


def _keys(fields: Iterable[str]) -> str:
    return " and ".join(f"policy.{KEYS[field]}" for field in fields)
