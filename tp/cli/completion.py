"""Shell completion. Outside a lab, or beside a broken file, it offers nothing and prints no error."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import get_completion_class

from tp.config.keys import aliases, declared
from tp.errors import InputError
from tp.extend.registry import components
from tp.lab.lab import Lab

_Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _completer(candidates: Callable[[click.Context], Iterable[str]]) -> _Completer:
    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
        try:
            return sorted({word for word in candidates(ctx) if word.startswith(incomplete)})
        except (InputError, OSError):
            return []

    return complete


@_completer
def experiments(ctx: click.Context) -> Iterable[str]:
    return [experiment.name for experiment in Lab.find().experiments()]


@_completer
def methods(ctx: click.Context) -> Iterable[str]:
    names = [name for recipe in components("recipes").values() for name in (recipe.name, *recipe.aliases)]
    return names + [name.removeprefix("tp/") for name in names]


@_completer
def profiles(ctx: click.Context) -> Iterable[str]:
    from tp.cluster.profiles import profile_names

    return profile_names(Lab.find().root)


@_completer
def keys(ctx: click.Context) -> Iterable[str]:
    # While an option waits for its value, click has not yet given the arguments their names.
    schema = Lab.find().experiment(ctx.params.get("exp") or "".join(ctx.args[:1])).recipe.load_schema()
    return [f"{name}=" for name in (*declared(schema), *aliases(schema)) if ".N." not in name]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the code for shell completion. It completes commands, experiments and keys.

    In ~/.bashrc: eval "$(tp completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind is not None
    for program in ("tp", "sf"):
        click.echo(kind(ctx.find_root().command, {}, program, f"_{program.upper()}_COMPLETE").source())
