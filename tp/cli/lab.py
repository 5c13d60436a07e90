"""Commands that make and browse a lab."""

from pathlib import Path

import click

from tp.cli import completion
from tp.cli.options import warn
from tp.cli.terminal import json_option, print_json, print_table
from tp.config.changes import Change
from tp.config.keys import default_of
from tp.config.node import Place, printable
from tp.config.writer import inline
from tp.errors import InputError
from tp.extend.recipe import Recipe
from tp.extend.registry import components, faults, find_recipe, plugins
from tp.lab import catalogue, scaffold
from tp.lab.lab import Experiment, Lab
from tp.lab.lock import LOCK_FILE, Lock
from tp.lab.resolve import kept_defaults, resolve

_method = click.option("--method", metavar="ID", shell_complete=completion.methods, help="One of `tp methods`.")
_framework = click.option(
    "--framework-version", metavar="V", help="The version of the method's framework, such as TRL."
)


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Make a lab. In an existing lab, add the shipped configs that are missing."""
    root = folder.expanduser().absolute()
    added = scaffold.init_lab(root)
    click.echo(f"{printable(str(root))} is a lab; {len(added)} files added. Next: tp new my-grpo --method grpo")


@click.command()
@click.argument("name")
@_method
@_framework
@click.option("--from", "source", metavar="EXP", shell_complete=completion.experiments, help="Fork this experiment.")
@click.option("--import", "foreign", type=click.Path(path_type=Path), help="Translate this NeMo-RL config.")
@click.option("--from-run", "run", metavar="RUN", help="Repeat this run, which may be a folder from another lab.")
def new(
    name: str,
    method: str | None,
    framework_version: str | None,
    source: str | None,
    foreign: Path | None,
    run: str | None,
) -> None:
    """Make an experiment: config.yaml, a README and a lock."""
    lab = Lab.find()
    if run is not None:
        if any(one is not None for one in (method, framework_version, source, foreign)):
            raise InputError("--from-run takes everything from the run; drop the other options")
        _repeat(lab, name, run)
        return
    if source is not None and foreign is not None:
        raise InputError("--from and --import both say where to start; keep one")
    if source is not None:
        parent = lab.experiment(source)
        if method is not None:
            warn([f"notice: --method is ignored; a fork keeps the method of {parent.name}, {parent.recipe.name}"])
        pinned = parent.lock if framework_version is None else parent.lock.on(parent.recipe, framework_version)
        experiment = scaffold.fork_experiment(parent, name, pinned)
    elif foreign is not None:
        experiment = _import(lab, name, foreign, method, framework_version)
    elif method is not None:
        recipe = find_recipe(method)
        experiment = scaffold.new_experiment(lab, name, recipe, Lock.of(recipe, framework_version))
    else:
        known = ", ".join(components("recipes"))
        raise InputError(
            f"say where to start: --method ID (one of {known}), --from EXP, --from-run RUN or --import FILE"
        )
    click.echo(f"Made {Place(experiment.folder)}. Edit its config.yaml, then: tp validate {name}")


def _repeat(lab: Lab, name: str, run: str) -> None:
    from tp.launch.repeat import repeat
    from tp.runs.store import RunStore

    found = RunStore(lab.runs).find(run)
    made = repeat(lab, name, found)
    click.echo(f"Made {Place(made.experiment.folder)} from {printable(found.id)}.")
    if made.changes:
        click.echo("These could make it differ from that run:")
    else:
        click.echo("Its settings, code, model, data and software are as they were.")
    for change in made.changes:
        click.echo(f"  {printable(change)}")
    click.echo(f"Next: {printable(made.command)}")


def _import(lab: Lab, name: str, file: Path, method: str | None, framework_version: str | None) -> Experiment:
    from tp.lab.nemo.translate import translate

    result = translate(file, find_recipe(method) if method else None)
    lock = Lock.of(result.recipe, framework_version)
    experiment = scaffold.new_experiment(lab, name, result.recipe, lock, result.files())
    click.echo("\n".join(result.report()))
    try:
        warn(resolve(experiment).warnings)
    except InputError as error:
        warn(["The imported config needs these edits:", str(error)])
    return experiment


@click.command()
@click.argument("exp", shell_complete=completion.experiments)
@_method
@_framework
@click.option("--dry-run", is_flag=True, help="Say which defaults would change, and leave the lock as it is.")
def lock(exp: str, method: str | None, framework_version: str | None, dry_run: bool) -> None:
    """Pin an experiment to its method's installed version. It says which defaults that changes."""
    experiment = Lab.find().experiment(exp)
    recipe = find_recipe(method) if method else experiment.recipe
    if not method and framework_version is None and experiment.lock.framework_version in recipe.framework_versions:
        framework_version = experiment.lock.framework_version
    pinned = Lock.of(recipe, framework_version)
    changing = _changing_defaults(experiment, recipe)
    if not dry_run:
        draft = experiment.folder / f".{LOCK_FILE}.new"
        draft.write_text(pinned.text())
        draft.replace(experiment.folder / LOCK_FILE)
    framework = f", framework version {pinned.framework_version}" if pinned.framework_version else ""
    verb = "would be" if dry_run else "is"
    click.echo(f"{experiment.name} {verb} locked to {pinned.recipe} {pinned.version}{framework}")
    if changing:
        click.echo("That changes these defaults for new runs. To keep an old value, write it into config.yaml.")
    for change in changing:
        click.echo(f"  {change.key.name}: {inline(change.before)} → {inline(default_of(change.key.field))}")
        click.echo(f"      {change.key.field.description}")


def _changing_defaults(experiment: Experiment, recipe: Recipe) -> list[Change]:
    try:
        if experiment.recipe.name != recipe.name:
            return []
    except InputError:  # the old lock is damaged, and this command is the way to mend it
        return []
    try:
        return kept_defaults(experiment)
    except InputError:  # the config cannot be read, so any of them may be in use
        return experiment.lock.later_changes(recipe)


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the lab's experiments."""
    rows = [_describe(experiment) for experiment in Lab.find().experiments()]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(["NAME", "METHOD", "MODEL", ""], ([value or "" for value in row.values()] for row in rows))
    else:
        click.echo("No experiments yet. Make one: tp new my-grpo --method grpo")


def _describe(experiment: Experiment) -> dict[str, str | None]:
    """One broken experiment must not hide the others."""
    row = {"name": experiment.name, "method": None, "model": None, "problem": None}
    try:
        row["method"] = experiment.lock.recipe
        origins = resolve(experiment, validate=False).origins
        model = origins.get(experiment.recipe.flags.get("model", "").split("."))
        row["model"] = model.value if model and isinstance(model.value, str) else None
    except InputError as error:
        row["problem"] = str(error).partition("\n")[0]
    return row


@click.command()
@click.argument("method", metavar="[ID]", required=False, shell_complete=completion.methods)
@json_option
def methods(method: str | None, as_json: bool) -> None:
    """List the methods, or every key of one."""
    recipes = [find_recipe(method)] if method else sorted(components("recipes").values(), key=lambda r: r.name)
    keys = catalogue.keys(recipes[0]) if method else []
    warn(f"warning: the plugin {one.name}: {fault}" for one in plugins() for fault in faults(one) if not method)
    if as_json:
        summaries = [catalogue.summary(recipe) for recipe in recipes]
        print_json(summaries[0] | {"keys": keys} if method else summaries)
        return
    rows = [(r.name, ", ".join(r.aliases), r.runs_on, ", ".join(r.framework_versions), r.summary) for r in recipes]
    print_table(["METHOD", "ALSO", "RUNS ON", "FRAMEWORK VERSIONS", ""], rows)
    for key in keys:
        default = "required" if key["required"] else f"default {catalogue.default_text(key)}"
        facts = "; ".join(filter(None, (key["type"], default, key["range"])))
        click.echo(f"\n{click.style(key['key'], bold=True)}  ({facts})\n    {catalogue.description(key)}")
