"""The first three steps of a submission: resolve the config, check it, and plan its layout on the profile."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tp.cluster.profiles import Profile
from tp.config.node import printable
from tp.errors import InputError
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.launch.downloads import fetch_all, fetch_model_configs
from tp.launch.fit import Fit, fit
from tp.loop.undeclared import as_method
from tp.plan.workload import GIB

if TYPE_CHECKING:  # `tp validate` has no use for the code that talks to Slurm
    from tp.launch.dispatch import Dispatch

_MOST_LINES = 10


@dataclass(frozen=True)
class CheckedRun:
    resolved: Resolved
    fit: Fit
    warnings: list[str]
    validated: bool

    def checked_again(self) -> "CheckedRun":
        return check_run(self.resolved.experiment, self.fit.profile, self.resolved.overrides, self.validated)


def check_run(experiment: Experiment, profile: Profile, overrides: Sequence[str], validate: bool = True) -> CheckedRun:
    """Raises `InputError` for a wrong config, and for a job that is clearly too large for the profile."""
    resolved = resolve(experiment, profile, overrides, validate)
    planned = fit(resolved, profile)
    warnings = resolved.warnings + planned.check() if validate else resolved.warnings
    return CheckedRun(resolved, planned, warnings, validate)


def check_variants(
    experiment: Experiment, profile: Profile, variants: Sequence[tuple[Mapping[str, str], Sequence[str]]]
) -> list[CheckedRun]:
    """Each variant is a pair: the settings that the sweep varies, and all of the run's overrides.

    It raises one error that has each distinct complaint once, with the first variant that drew it.
    """
    checked = []
    failed = 0
    complaints: dict[str, Mapping[str, str]] = {}
    for varied, overrides in variants:
        try:
            checked.append(check_run(experiment, profile, overrides))
        except InputError as error:
            failed += 1
            for line in str(error).splitlines():
                complaints.setdefault(line, varied)
    if not failed:
        return checked
    lines = []
    for line, varied in list(complaints.items())[:_MOST_LINES]:
        settings = " ".join(f"{key}={value}" for key, value in varied.items())
        lines.append(f"{line} (with {printable(settings)})" if varied else line)
    if len(variants) > 1:
        lines.append(f"{failed} of {len(variants)} variants are invalid, so none was submitted")
    raise InputError("\n".join(lines))


def with_model_configs(runs: Sequence[CheckedRun]) -> list[CheckedRun]:
    """Downloads each model's config.json. The runs are then checked by that, and not by a shape that tp ships."""
    downloaded = [fetch_model_configs(run.resolved) for run in runs]
    return [run.checked_again() for run in runs] if any(downloaded) else list(runs)


def with_inputs(runs: Sequence[CheckedRun]) -> list[CheckedRun]:
    """Downloads what the jobs will read. Weights come last, so that none are downloaded for a job that cannot run."""
    runs = with_model_configs(runs)
    fetch_all([run.resolved for run in runs])
    # The plan that is recorded goes by the model's own config.json, also where a rehearsal downloaded that.
    return [replace(run, fit=fit(run.resolved, run.fit.profile)) for run in runs]


def config_warnings(runs: Sequence[CheckedRun]) -> list[str]:
    return list(dict.fromkeys(line for run in runs for line in run.warnings))[:_MOST_LINES]


def site_warnings(runs: Sequence[CheckedRun], dispatch: "Dispatch") -> list[str]:
    """Of the disk that gets the checkpoints, and of the Python that will run the job."""
    warnings = _disk_warnings(runs, dispatch.store.dir)
    if as_method(runs[0].resolved.config):
        warnings += dispatch.torch_warnings()
    return warnings


def _disk_warnings(runs: Sequence[CheckedRun], folder: Path) -> list[str]:
    need = sum(run.fit.disk_bytes() for run in runs)
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if need <= free:
        return []
    sizes = f"checkpoints may take {need / GIB:,.0f} GiB, and {printable(str(folder))} has {free / GIB:,.0f} GiB free"
    return [f"warning: {sizes}; set TP_RUNS_DIR to a larger disk, or lower checkpointing.keep_top_k"]
