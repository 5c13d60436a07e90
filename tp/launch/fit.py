"""Whether an experiment fits a profile: its plan, and the refusals and warnings that follow from that."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tp.cluster.gpus import visible_gpus
from tp.cluster.profiles import Profile
from tp.cluster.site import mebibytes
from tp.config.node import printable
from tp.config.schema import Context, NotKnownYet
from tp.errors import InputError
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.loop.models import require_one_vocabulary
from tp.loop.undeclared import UndeclaredMethod, as_method
from tp.models import hub
from tp.models.shapes import known_shape
from tp.plan.choice import KEYS
from tp.plan.search import Plan, fewest_devices, plan
from tp.plan.summary import checkpoint_bytes, in_words, kept
from tp.plan.workload import GIB, Hardware, Workload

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
        """Of the checkpoints that exist at one time: the best, the latest, and the one being written."""
        if self.plan is None or (method := as_method(self.resolved.config)) is None:
            return 0
        with suppress(NotKnownYet):
            saving = method.checkpointing
            if saving.enabled:
                saves = -(-method.requirements().loop.max_num_steps // saving.save_period)
                most = 10 if saving.keep_top_k is None else saving.keep_top_k + 2
                return checkpoint_bytes(self.plan) * min(saves, most)
        return 0

    def _shortfall(self, found: Plan) -> str:
        hardware, best, name = found.memory_model.hardware, found.best, self.resolved.config.policy.model_name
        need = f"{name} needs about {best.peak / GIB:,.0f} GiB on each {'GPU' if hardware.gpu else 'rank'}"
        have = f"{(hardware.memory or 0) / GIB:.0f} GiB"
        if not hardware.gpu:
            return f"{need}, and the profile gives {have}; raise its memory_per_device, or choose a smaller model"
        problem = f"{need} of {have}, a close call" if found.verdict == "close" else f"{need}, which has {have}"
        return f"{best.obstacle or problem}; {self._remedy(found)}"

    def _remedy(self, found: Plan) -> str:
        work, hardware, name = found.memory_model.work, found.memory_model.hardware, self.profile.name
        node = hardware.per_node if self.profile.local else self.profile.site.devices_per_node
        fixes = []
        each = " for the trainer, and as many for rollouts" * bool(hardware.samplers)
        if count := fewest_devices(work, hardware, node):
            fix = f"it takes {count} such GPUs" if self.profile.local else f"the smallest that fits is {name}:{count}"
            fixes.append(fix + each)
        if loosened := _loosened(work, hardware):
            fixes.append(f"it fits here with {loosened} at auto")
        elif not count and work.pins and (count := fewest_devices(_unpinned(work), hardware, node)):
            fixes.append(f"with {_keys(work.pins)} at auto it fits {name}:{count}{each}")
        return ", or ".join(fixes) or "no number of GPUs is enough; lower policy.max_total_sequence_length"

    def _waste(self, found: Plan) -> Iterator[str]:
        work, choice, layout = found.memory_model.work, found.best.choice, found.best.layout
        node = self.profile.devices_per_node
        for field in ("tp", "vllm_tp"):
            if self.profile.nodes > 1 and node % (size := getattr(choice, field)):
                yield f"policy.{KEYS[field]} {size} spans nodes of {node} GPUs, which is slow; set it to auto"
        if (rows := work.samples // work.together) < layout.dp:
            idle = f"a batch of {rows} leaves some replicas of {in_words(vars(layout))} with no work"
            yield f"{idle}; raise the batch size, or take fewer GPUs"


def fit(resolved: Resolved, profile: Profile) -> Fit:
    def unplanned(reason: str) -> Fit:
        return Fit(resolved, profile, None, reason)

    if (method := as_method(resolved.config)) is None:
        return unplanned(f"{resolved.recipe.name} does not run on tp's trainer, whose memory alone tp knows")
    try:
        requirements = method.requirements()
        shapes = {}
        for role, name in requirements.model_names(method.policy).items():
            if (shape := known_shape(name, resolved.context)) is None:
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
    if (key := repr((work, hardware))) not in _plans:
        _plans[key] = plan(work, hardware)
    return _plans[key]


def resolve_for(experiment: Experiment, profile: Profile, overrides: Sequence[str], validate: bool = True) -> Resolved:
    """As `resolve`, and it also refuses a job that is clearly too large for the profile."""
    resolved = resolve(experiment, profile, overrides, validate)
    return replace(resolved, warnings=resolved.warnings + fit(resolved, profile).check()) if validate else resolved


def confirmed(resolved: Resolved, profile: Profile) -> Resolved:
    """Checked again by the model's own config.json, so that no weights are downloaded for a job that cannot run."""
    return resolve_for(resolved.experiment, profile, resolved.overrides) if fetch_shape(resolved) else resolved


def fetch_shape(resolved: Resolved, *, exact: bool = True) -> bool:
    """Downloads each model's config.json, and says whether it had to. Without ``exact`` a shipped shape will do."""
    find = hub.cached_folder if exact else known_shape
    absent = [name for name in _model_names(resolved).values() if not find(name, resolved.context)]
    for name in absent:
        hub.fetch_config(name, resolved.context)
    return bool(absent)


def fetch_inputs(resolved: Resolved) -> None:
    """Downloads what the job will read."""
    resolved.fetch()
    names = _model_names(resolved)
    if len(names) > 1:
        require_one_vocabulary({role: _fetch_with_tokenizer(name, resolved.context) for role, name in names.items()})


def _fetch_with_tokenizer(name: str, context: Context) -> Path:
    hub.fetch_tokenizer(name, context)
    return hub.fetch_model(name, context)


def _model_names(resolved: Resolved) -> dict[str, str]:
    """By role, as far as they are known here."""
    names = {}
    if method := as_method(resolved.config):
        with suppress(NotKnownYet):
            names["policy"] = method.policy.model_name
            names |= method.requirements().model_names(method.policy)
    return names


def disk_warnings(every: Sequence[Resolved], profile: Profile, folder: Path) -> list[str]:
    need = sum(fit(resolved, profile).disk_bytes() for resolved in every)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    sizes = f"checkpoints may take {need / GIB:,.0f} GiB, and {printable(str(folder))} has {free / GIB:,.0f} GiB free"
    return [f"warning: {sizes}; set TP_RUNS_DIR to a larger disk, or lower checkpointing.keep_top_k"] * (need > free)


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
    tries = {_keys([pin]): replace(work, pins={k: v for k, v in work.pins.items() if k != pin}) for pin in work.pins}
    tries |= {_keys(work.pins): _unpinned(work)} if work.pins else {}
    return next(
        (keys for keys, freer in tries.items() if (new := plan(freer, hardware)) and new.verdict == "fits"), None
    )


def _unpinned(work: Workload) -> Workload:
    return replace(work, pins={}, stage_layers=(None, None))


def _keys(fields: Iterable[str]) -> str:
    return " and ".join(f"policy.{KEYS[field]}" for field in fields)
