"""`tp job samples`."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace

import click

from tp.cli.runs import find_run, run_argument
from tp.cli.terminal import cell, json_option, plain, print_fields, print_json
from tp.errors import InputError
from tp.runs.metrics import Row, read_samples, sample_steps
from tp.runs.run import Run
from tp.runs.sample_search import Condition, Matches, Query, as_text, group_of, with_prompt_id

_OF_THE_GROUP = ("step", "split", "task", "row", "prompt_id", "prompt", "answer")
_NARROWEST_COLUMN = 34


@click.command()
@run_argument
@click.option("--step", metavar="N|A..B|all", help="By default the last; all when you filter, search or sort.")
@click.option("--split", help="Only samples of this split, such as train.")
@click.option(
    *("--where", "conditions"),
    multiple=True,
    metavar="CONDITION",
    help="Such as 'reward>0.5', correct=false or 'completion~sorry'. May be repeated.",
)
@click.option("--search", metavar="TEXT", help="Only samples with this in their prompt, completion or error.")
@click.option("--prompt", metavar="ID", help="Follow the prompt with this prompt_id through the run.")
@click.option("--sort", metavar="KEY", help="The highest first, by a key such as reward, advantage or length.")
@click.option("--reverse", is_flag=True, help="The lowest first; without --sort, the latest step first.")
@click.option("--group", is_flag=True, help="Show each sample's whole group, side by side.")
@click.option("-n", "--count", type=click.IntRange(0), help="How many; 0 is all. By default 5, and all in JSON.")
@json_option
def samples(
    name: str,
    step: str | None,
    split: str | None,
    conditions: tuple[str, ...],
    search: str | None,
    prompt: str | None,
    sort: str | None,
    reverse: bool,
    group: bool,
    count: int | None,
    as_json: bool,
) -> None:
    """Sort, filter and search the completions that a run kept."""
    run = find_run(name)
    asked = [*map(Condition.parse, conditions), *([Condition("prompt_id", "=", prompt)] if prompt else [])]
    query = Query(tuple(asked), search or "", sort or "", reverse)
    is_plain = query == Query() and step is None
    if count is None and (as_json or prompt):
        count = 0
    elif count is None:
        count = 1 if group else 5
    in_split = [Condition("split", "=", split)] if split else []
    narrowed = replace(query, conditions=(*asked, *in_split), most=None if group else count or None)
    by_step = (narrowed.in_step(at, read_samples(run.dir, at)) for at in reversed(_steps(run, step)))
    found = next((one for one in by_step if one.rows), Matches()) if is_plain else narrowed.over(by_step)
    query.require_keys(found)
    groups = _groups(run, found.rows, count, largest_first=not sort) if group else []
    if as_json:
        print_json([row for members in groups for row in members] if group else found.rows)
        return
    if group:
        for members in groups:
            _print_group(members)
    else:
        for row in found.rows:
            _print_sample(row)
    if is_plain and not found.rows:
        click.echo(plain(f"{run.id} has no samples" + (f" of the split {split}." if split else ".")))
    elif not is_plain and (query != Query() or not found.rows):
        shown = f"; {len(found.rows)} are shown, and -n 0 shows all" if len(found.rows) < found.count else ""
        click.echo(f"{found.in_words()}{shown}.")
    elif len(found.rows) < found.count:
        click.echo(f"{len(found.rows)} of {found.count}; -n 0 shows all.")


def _steps(run: Run, typed: str | None) -> list[int]:
    steps = sample_steps(run.dir)
    if typed in (None, "all"):
        return steps
    match = re.fullmatch(r"(-?[0-9]{1,12})|([0-9]{0,12})\.\.([0-9]{0,12})", typed or "")
    if match is None:
        raise InputError(f"--step {typed}: give a step, a range such as 10..20, or all")
    first = int(match[1] or match[2] or 0)
    last = int(match[1] or match[3] or max(steps, default=0))
    if match[3] and last < first:
        raise InputError(f"--step {typed}: a range goes upwards; write {last}..{first}")
    if within := [step for step in steps if first <= step <= last]:
        return within
    nearest = f"the nearest is {min(steps, key=lambda known: abs(known - first))}" if steps else "it has none at all"
    raise InputError(f"{run.id} has no samples at step {typed}; {nearest}")


def _groups(run: Run, rows: Sequence[Row], count: int, *, largest_first: bool) -> list[list[Row]]:
    """All that is kept of the groups of these samples, each with its best response first."""
    steps = {group_of(row): row["step"] for row in rows}
    keys = list(steps)
    if largest_first:
        keys.sort(key=[group_of(row) for row in rows].count, reverse=True)
    members: dict[str, list[Row]] = {key: [] for key in keys[: count or None]}
    for step in {steps[key] for key in members}:
        for row in read_samples(run.dir, step):
            row = with_prompt_id(row | {"step": step})
            members.get(group_of(row), []).append(row)
    return [Query(sort="reward").in_step(steps[key], own).rows for key, own in members.items()]


def _text(value: object) -> str:
    return cell(value) if isinstance(value, int | float) else as_text(value) or "(empty)"


def _figures(row: Row) -> str:
    shown = {key: value for key, value in row.items() if isinstance(value, int | float) or key == "extreme"}
    hidden = (*_OF_THE_GROUP, "group", "group_size", "reward")
    return "  ".join(f"{key} {cell(value)}" for key, value in shown.items() if key not in hidden)


def _print_sample(row: Row) -> None:
    named = [key for key, value in row.items() if not isinstance(value, int | float) and key != "extreme"]
    fields = [(key, _text(row[key])) for key in ("step", *named, "reward") if row.get(key) is not None]
    print_fields([*fields, ("figures", _figures(row))])
    click.echo()


def _print_group(members: Sequence[Row]) -> None:
    from rich.box import SQUARE
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    first = members[0]
    print_fields((key, _text(first[key])) for key in _OF_THE_GROUP if first.get(key) is not None)
    width = shutil.get_terminal_size().columns
    abreast = max(1, min(len(members), width // _NARROWEST_COLUMN))
    table = Table(box=SQUARE, show_header=False, show_lines=True, expand=True)
    for _ in range(abreast):
        table.add_column(ratio=1, overflow="fold")
    cells = []
    for row in members:
        head = f"reward {cell(row.get('reward'))}  {_figures(row)}"
        body = [_text(row[key]) for key in ("completion", "error") if row.get(key) is not None]
        cells.append(Text.assemble((plain(head), "bold"), plain("\n\n" + "\n".join(body))))
    for start in range(0, len(cells), abreast):
        table.add_row(*cells[start : start + abreast])
    Console(width=width).print(table)
    if isinstance(size := first.get("group_size"), int) and len(members) < size:
        click.echo(f"{len(members)} of the group's {size} were kept; samples_to_log: all keeps every one.")
    click.echo()
