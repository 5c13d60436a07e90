"""The entry point. It loads only the command that was asked for, and turns failures into exit statuses."""

import os
import sys
from pathlib import Path
from pkgutil import resolve_name

import click

from tp import __version__
from tp.errors import InputError, JobError

_COMMANDS = {
    "init": "lab:init",
    "new": "lab:new",
    "ls": "lab:ls",
    "methods": "lab:methods",
    "lock": "lab:lock",
    "validate": "check:validate",
    "config": "check:config",
    "plan": "plan:plan",
    "rehearse": "rehearse:rehearse",
    "profiles": "site:profiles",
    "doctor": "site:doctor",
    "submit": "submit:submit",
    "sweep": "submit:sweep",
    "job": "job:job",
    "compare": "compare:compare",
    "console": "console:console",
    "export": "results:export",
    "eval": "evaluate:evaluate",
    "serve": "results:serve",
    "data": "data:data",
    "score": "score:score",
    "plugin": "plugin:plugin",
    "completion": "completion:completion",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(f"tp.cli.{_COMMANDS[cmd_name]}") if cmd_name in _COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="tp")
def cli() -> None:
    """Post-train language models on Slurm."""


def main() -> None:
    try:
        cli()
    except (InputError, JobError) as error:
        click.echo(error, err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        from tp.runs.disks import full_disk

        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        click.echo(full_disk(error, Path.cwd()) or f"{place}{error.strerror or error}", err=True)
        sys.exit(1)
