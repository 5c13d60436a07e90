"""Commands that write, install, list and remove plugins."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tp.cli import completion
from tp.cli.terminal import json_option, print_json, print_table
from tp.config.node import printable
from tp.errors import InputError, suggest
from tp.extend import pip, registry, scaffold
from tp.extend.package import Package
from tp.lab.lab import Lab
from tp.lab.plugins import Pin, PluginLock

_SHOWN = 8


def _exp_option(text: str) -> Any:
    return click.option("--exp", metavar="EXP", shell_complete=completion.experiments, help=text)


@click.group()
def plugin() -> None:
    """Write, install, list and remove plugins."""


@plugin.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(scaffold.KINDS), required=True, help="What it provides.")
def new(name: str, kind: str) -> None:
    """Write a working package, with a test, into the folder NAME."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    scaffold.new_plugin(folder, kind)
    shown = printable(shlex.quote(name))
    click.echo(f"Made {shown}. Its README says how to use it. Next: tp plugin install {shown} --exp EXP")


@plugin.command()
@json_option
def ls(as_json: bool) -> None:
    """List the installed plugins, what each provides, and what is wrong with it."""
    found = [_describe(one) for one in sorted(registry.plugins(), key=lambda one: (-one.precedence, one.name))]
    if as_json:
        print_json(found)
        return
    rows = []
    for one in found:
        lines = [(kind, _abridged(names)) for kind, names in one["provides"].items()]
        lines += [("PROBLEM", problem) for problem in one["problems"]]
        rows += [(one["name"], one["version"], *line) for line in lines or [("nothing", "")]]
    print_table(["PLUGIN", "VERSION", "PROVIDES", ""], rows)


def _describe(one: registry.Plugin) -> dict[str, Any]:
    provides = {kind: [item.name for item in one.provides(kind)] for kind in registry.KINDS if one.provides(kind)}
    problems = registry.faults(one)
    return {
        "name": one.name,
        "version": one.distribution.version,
        "digest": None if problems or one.name == registry.OWN else Package.of(one).digest(),
        "provides": provides,
        "problems": problems,
    }


def _abridged(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more (see --json)" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


@plugin.command()
@click.argument("spec")
@_exp_option("Lock this experiment to the plugin's version and code.")
@click.option("-e", "--editable", is_flag=True, help="Use the folder in place, while you work on it.")
def install(spec: str, exp: str | None, editable: bool) -> None:
    """Install a plugin with pip. SPEC is a folder, a wheel, a git URL or NAME==VERSION."""
    lock = None if exp is None else PluginLock(Lab.find().experiment(exp).folder)
    if lock:
        lock.read()  # a damaged one is reported before anything is installed
    name = pip.install(spec, editable=editable)
    # Only a new Python sees an editable installation, or an upgrade of what this one has imported.
    listing = subprocess.run([sys.executable, "-P", "-m", "tp", "plugin", "ls", "--json"], stdout=subprocess.PIPE)
    if listing.returncode:
        raise InputError(f"{name} was installed, and now ends tp as it loads; run `pip uninstall {name}`")
    found = next((one for one in json.loads(listing.stdout) if one["name"] == name != registry.OWN), None)
    if found is None:
        raise InputError(f"{name} is installed, but is no plugin of tp; it needs an entry point in the group tp")
    if found["problems"]:
        fix = f"Fix it and install it again, or run `tp plugin remove {name}`"
        raise InputError(f"the plugin {name} is installed, but cannot be used: {found['problems'][0]}. {fix}")
    provides = "; ".join(f"{kind}: {_abridged(names)}" for kind, names in found["provides"].items())
    click.echo(printable(f"Installed {name} {found['version']} ({provides or 'it provides nothing'})"))
    if lock:
        lock.write(lock.read() | {name: Pin(name, found["version"], found["digest"])})
        click.echo(printable(f"{lock.folder.name} is locked to it"))


@plugin.command()
@click.argument("name")
@_exp_option("Unlock only this experiment. The plugin stays installed while another is locked to it.")
def remove(name: str, exp: str | None) -> None:
    """Uninstall a plugin, and take it out of the lab's locks. Jobs keep their own copy."""
    name = registry.canonical(name)
    installed = [one.name for one in registry.plugins() if one.name != registry.OWN]
    if name == registry.OWN:
        raise InputError(f"{name} is tp itself; name one of the others in `tp plugin ls`")
    own = None if exp is None else PluginLock(Lab.find().experiment(exp).folder)
    if own and name not in (pins := own.read()):
        raise InputError(printable(f"{own.folder.name} is not locked to a plugin {name}; {suggest(name, pins)}"))
    holders = _locks_with(name)
    if name not in installed and not (own or holders):
        raise InputError(printable(f"no plugin {name} is installed; {suggest(name, installed)}"))
    if others := [lock.folder.name for lock in holders if own and lock != own]:
        click.echo(printable(f"{name} stays installed for {', '.join(others)}"))
    elif name in installed:
        pip.uninstall(name)
        click.echo(printable(f"Uninstalled {name}"))
    for lock in [own] if own else holders:
        lock.write({other: pin for other, pin in lock.read().items() if other != name})
        click.echo(printable(f"{lock.folder.name} is no longer locked to {name}"))


def _locks_with(name: str) -> list[PluginLock]:
    locks = []
    with suppress(InputError):  # outside a lab there are none
        for experiment in Lab.find().experiments():
            with suppress(InputError):  # a damaged lock is its own experiment's problem
                locks += [lock] if name in (lock := PluginLock(experiment.folder)).read() else []
    return locks
