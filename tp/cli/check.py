"""Commands that check an experiment before it is submitted."""

import click

from tp.cli.options import experiment_options, warn
from tp.cli.terminal import json_option, print_json
from tp.cluster.profiles import find_profile
from tp.config.node import printable
from tp.config.writer import explained, inline, to_yaml
from tp.inspection.model import unchecked_models
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.launch.preflight import check_run, model_warnings


def _resolve(experiment: Experiment, spec: str | None, overrides: tuple[str, ...], **how: bool) -> Resolved:
    profile = None if spec is None else find_profile(spec, experiment.lab.root)
    resolved = resolve(experiment, profile, overrides, **how)
    warn(resolved.warnings)
    return resolved


@click.command()
@experiment_options
@json_option
def validate(experiment: Experiment, profile: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check an experiment. It prints nothing where all is well, and all could be checked."""
    if profile is None:
        resolved = resolve(experiment, None, overrides)
        warnings = resolved.warnings + model_warnings(resolved)
    else:
        checked = check_run(experiment, find_profile(profile, experiment.lab.root), overrides)
        resolved, warnings = checked.resolved, checked.warnings
    unchecked = unchecked_models(resolved)
    warn(warnings + unchecked)
    if as_json:
        print_json({"warnings": warnings} | ({"unchecked": unchecked} if unchecked else {}))


@click.command()
@experiment_options
@click.option("--explain", is_flag=True, help="Show which file and line set each value, and what it overrode.")
@click.option("--no-validate", is_flag=True, help="Print the config even where a key or a value is wrong.")
@json_option
def config(
    experiment: Experiment,
    profile: str | None,
    overrides: tuple[str, ...],
    explain: bool,
    no_validate: bool,
    as_json: bool,
) -> None:
    """Print an experiment's config, with all layers merged."""
    resolved = _resolve(experiment, profile, overrides, validate=not no_validate, checks=False)
    if as_json:
        result = list(explained(resolved.stored, resolved.origins)) if explain else resolved.stored
        print_json(result)
    elif explain:
        for row in explained(resolved.stored, resolved.origins):
            past = "".join(f", overrode {inline(old['value'])} from {old['source']}" for old in row["overrode"])
            setting = f"{printable(row['key'])}: {inline(row['value'])}"
            click.echo(f"{setting:<64} " + click.style(f"# {row['source']}{past}", dim=row["source"] == "default"))
    else:
        click.echo(to_yaml(resolved.stored), nl=False)
