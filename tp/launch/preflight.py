"""The first three steps of a submission: resolve the config, check it, and plan its layout on the profile."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tp.cluster.profiles import Profile
from tp.config.node import printable
from tp.config.schema import READER, Finding
from tp.errors import InputError
from tp.inspection.model import config_findings
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.launch.downloads import fetch_model_configs
from tp.launch.fit import Fit, fit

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
    warnings = resolved.warnings + model_warnings(resolved) + planned.check() if validate else resolved.warnings
    return CheckedRun(resolved, planned, warnings, validate)


def model_warnings(resolved: Resolved) -> list[str]:
    """From each model's config.json. It raises `InputError` for what tp would get wrong."""
    return judged(resolved, config_findings(resolved))


def judged(resolved: Resolved, findings: Iterable[Finding]) -> list[str]:
    """A run that an older tp began may go on as it began, so it is only warned."""
    is_older = resolved.context._reader < READER
    return resolved.judge(replace(finding, warning=True) if is_older else finding for finding in findings)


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


def config_warnings(runs: Sequence[CheckedRun]) -> list[str]:
    lines = list(dict.fromkeys(line for run in runs for line in run.warnings))
    return lines if len(runs) == 1 else lines[:_MOST_LINES]
