"""The arguments that every command on an experiment takes."""

import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import click

from tp.cli import completion
from tp.config.node import Place
from tp.errors import InputError
from tp.lab.lab import Experiment, Lab

_FLAGS = {
    "model": ("MODEL", "A Hugging Face model id, or a model's folder."),
    "train-data": ("FILE", "The training data: a file, folder or glob."),
    "validation-data": ("FILE", "The validation data."),
}


def profile_option(text: str) -> Callable[[Any], Any]:
    """Given twice, its values are joined by a comma."""
    return click.option(
        "--profile",
        multiple=True,
        metavar="NAME[:COUNT]",
        shell_complete=completion.profiles,
        callback=lambda _context, _option, given: ",".join(given) if given else None,
        help=f"{text} For a separate rollout pool give two: train=h200:8 and rollout=h200:8.",
    )


def experiment_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Calls the command with ``experiment``, ``profile`` (as typed, or the experiment's default) and ``overrides``."""

    @wraps(command)
    def wrapper(exp: str, profile: str | None, settings: tuple[str, ...], **rest: Any) -> Any:
        experiment = Lab.find().experiment(exp)
        overrides = [absolute_setting(setting, experiment) for setting in settings]
        for flag in _FLAGS:
            value = rest.pop(flag.replace("-", "_"))
            if value is not None:
                if not value:
                    raise InputError(f"--{flag} is empty; give it a value, or leave it out")
                overrides.append(f"--{flag}={_absolute(value, is_path=flag != 'model')}")
        profile = _default_profile(experiment) if profile is None else profile
        return command(experiment=experiment, profile=profile, overrides=tuple(overrides), **rest)

    decorators = [
        click.argument("exp", shell_complete=completion.experiments),
        profile_option("Hardware, such as h200:8."),
        click.option(
            *("-s", "--set", "settings"),
            multiple=True,
            metavar="KEY=VALUE",
            shell_complete=completion.keys,
            help="Set a config key. May be repeated.",
        ),
        *(
            click.option(f"--{flag}", metavar=metavar, type=click.Path(readable=False), help=text)
            for flag, (metavar, text) in _FLAGS.items()
        ),
    ]
    decorated: Callable[..., Any] = wrapper
    for decorator in reversed(decorators):
        decorated = decorator(decorated)
    return decorated


def _default_profile(experiment: Experiment) -> str | None:
    """A mistake in the file that names it is reported there, since the user typed no profile."""
    profile = experiment.default_profile
    if profile is not None:
        from tp.cluster.profiles import find_profile

        try:
            find_profile(profile, experiment.lab.root)
        except InputError as error:
            raise InputError(f"{Place(experiment.folder / 'cluster')}: {error}") from None
    return profile


def absolute_setting(setting: str, experiment: Experiment) -> str:
    """``key=value``, with the path of a model or of data made absolute where it names something from here."""
    key, equals, value = setting.partition("=")
    if key.startswith("--"):
        raise InputError(f"--set {key}: a key has no leading dashes; write it as in policy.optimizer.kwargs.lr=2e-5")
    return f"{key}{equals}{_absolute(value)}" if value and key in experiment.recipe.flags.values() else setting


def _absolute(value: str, is_path: bool = False) -> str:
    path = os.path.expanduser(value)
    if "${" in value or not (is_path or path.startswith(("./", "../")) or os.path.exists(path)):
        return value
    return os.path.abspath(path)


def required_profile(profile: str | None, experiment: Experiment) -> str:
    if profile is None:
        from tp.cluster.profiles import profile_names

        names = ", ".join(profile_names(experiment.lab.root))
        raise InputError(f"say where to run, as in --profile h200:8; the profiles are {names}")
    return profile


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line, err=True)
