"""Warnings about where a job will run: the profile, its Python, and the disks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from tp.cluster.disks import Disk
from tp.config.node import printable
from tp.config.schema import NotKnownYet
from tp.config.validation import sections
from tp.data.source_config import SourceConfig
from tp.inspection.model import models_of
from tp.inspection.profile import package_doubts, profile_doubts, unshared_doubts
from tp.launch.dispatch import Dispatch
from tp.launch.preflight import CheckedRun
from tp.loop.config import SampledPolicyConfig
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.plan.workload import GIB
from tp.rewards.config import RewardConfig

_SMALL_QUOTA = 50 * GIB
"""A run that needs less is not worth a word about quotas."""


def site_warnings(runs: Sequence[CheckedRun], dispatch: Dispatch) -> list[str]:
    warnings = _disk_warnings(runs, dispatch.store.dir)
    if as_method(runs[0].resolved.config):
        warnings += dispatch.torch_warnings()
    if runs[0].validated:
        doubts = _doubts(runs[0], dispatch)
        warnings += [printable(f"--profile {dispatch.profile.spec}: warning: {doubt}") for doubt in doubts]
    return warnings


def _doubts(run: CheckedRun, dispatch: Dispatch) -> Iterator[str]:
    profile = dispatch.profile
    yield from profile_doubts(profile)
    with suppress(NotKnownYet):
        yield from package_doubts(profile, _packages(run))
    with suppress(NotKnownYet):
        yield from unshared_doubts(profile, dispatch.lab, _inputs(run) | {"the runs' folder": dispatch.store.dir})
    for _, section in sections(run.resolved.config):
        with suppress(NotKnownYet):
            if not isinstance(section, RewardConfig) or section.name != "judge":
                continue
            host = urlsplit(str(section.options.get("base_url"))).hostname
            if host in ("localhost", "127.0.0.1") and profile.device == "cuda" and not profile.local:
                yield f"the judge is at {host}, which on a node is that node; give the name of the judge's machine"


def _packages(run: CheckedRun) -> dict[str, str]:
    method = as_method(run.resolved.config)
    if method is None:
        return {}
    packages = dict.fromkeys(("torch", "transformers", "megatron"), "train")
    if isinstance(method.policy, SampledPolicyConfig):
        packages["vllm"] = "train"
    if run.fit.profile.device == "cuda" and run.fit.plan and run.fit.plan.memory_model.work.shape.is_recurrent:
        packages["fla"] = "gpu"
    return packages


def _inputs(run: CheckedRun) -> dict[str, Path]:
    context = run.resolved.context
    folders = {f"the {role}": hub.cached_folder(one.name, context) for role, one in models_of(run.resolved).items()}
    sources = [section for _, section in sections(run.resolved.config) if isinstance(section, SourceConfig)]
    files = {f"the data {one.data_path}": context.locate(one.data_path) for one in sources if one.data_path}
    return {what: folder for what, folder in folders.items() if folder} | files


def _disk_warnings(runs: Sequence[CheckedRun], folder: Path) -> list[str]:
    need = sum(run.fit.disk_bytes() for run in runs)
    disk = Disk.under(folder)
    free = disk.free_bytes
    sizes = f"checkpoints may take {need / GIB:,.0f} GiB, and {printable(str(folder))} has {free / GIB:,.0f} GiB free"
    if need > free:
        return [f"warning: {sizes}; set TP_RUNS_DIR to a larger disk, or lower checkpointing.keep_top_k"]
    if need > _SMALL_QUOTA and (doubt := disk.quota_doubt()):
        return [f"note: {sizes}, but {printable(doubt)}"]
    return []
