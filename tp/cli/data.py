"""`tp data`: how a data file is read."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import ValidationError

from tp.cli import preview
from tp.cli.terminal import plain
from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.source import Source
from tp.data.source_config import Need, ReadingConfig, SourceConfig
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError

_MEASURED = 2000


def _reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """A flag for each key that says how a source is read."""
    for name, field in reversed(ReadingConfig.model_fields.items()):
        flag = f"--{name.replace('_', '-')}"
        command = click.option(flag, is_flag=field.annotation == bool | None, help=field.description)(command)
    return command


def source_config(context: Context, **settings: Any) -> SourceConfig:
    try:
        config = SourceConfig(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
    for finding in config.check(context):
        raise InputError(f"{finding.key}: {finding.message}")
    return config


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help='Print {"format", "rows"}, with every row.')
@click.option("-n", "--rows", "shown", type=click.IntRange(0), default=3, help="How many rows to show.")
@click.option("--as", "need", type=click.Choice(get_args(Need)), help="Read it as GRPO, SFT or DPO would.")
@click.option("--model", help="Add lengths in this model's tokens, and mark the tokens that would be trained.")
@click.option("--chat-template", help="With --model: a template, or its file, instead of the model's own.")
@click.option("--last-only", is_flag=True, help="With --model: only the assistant's last turn is trained.")
@click.option("--hub", is_flag=True, help="FILE is the name of a Hugging Face data set.")
@click.option("--subset", help="With --hub: the data set's configuration.")
@click.option("--split", help="With --hub, or a folder from save_to_disk: the split, if not train.")
@click.option("--to-energon", "folder", type=Path, metavar="DIR", help="Write the rows and their images as shards.")
@click.option("--holdout", type=float, help="With --to-energon: the share of the rows that go into the split val.")
@_reading_options
def data(
    file: str,
    as_json: bool,
    shown: int,
    need: Need | None,
    model: str | None,
    chat_template: str | None,
    last_only: bool,
    hub: bool,
    folder: Path | None,
    holdout: float | None,
    **settings: Any,
) -> None:
    """Show how a data file, folder or glob is read."""
    if (chat_template or last_only) and not model:
        raise InputError("--chat-template and --last-only need --model")
    if not hub and (settings["subset"] or (settings["split"] and not Path(file, "dataset_dict.json").exists())):
        raise InputError("--subset and --split are for Hugging Face data sets; add --hub")
    if holdout is not None and not (folder and 0 <= holdout < 1):
        raise InputError("--holdout takes a share from 0 to below 1, and needs --to-energon")
    if folder and (model or need not in (None, "conversations")):
        raise InputError("--to-energon writes conversations, for any model; leave out --model and --as")
    context = Context(Path(), Path())
    config = source_config(context, **{"dataset_name" if hub else "data_path": file}, **settings)
    if folder:
        _to_energon(config, context, folder, holdout or 0, as_json)
        return
    source = Source(config, context, need)
    total = sum(1 for _ in source)  # all of it first, so that a broken file prints nothing but its error
    tokenizer = ChatTokenizer(TokenizerConfig(chat_template=chat_template), model, context) if model else None
    for note in source.notes:
        click.echo(plain(note), err=True)

    def rows(step: int = 1) -> Iterator[Example]:
        examples = islice(Source(config, context, need), 0, None, step)
        return (replace(row, messages=row.prompt) if need == "prompts" else row for row in examples)

    if as_json:
        click.echo(f'{{"format": {json.dumps(", ".join(source.formats))}, "rows": [')
        for number, row in enumerate(rows(), 1):
            print(_json_row(row, tokenizer, last_only), end=",\n" if number < total else "\n")
        click.echo("]}")
        return
    click.echo("format  " + ", ".join(f"{name} ({count:,})" for name, count in source.formats.items()))
    click.echo(f"rows    {total:,} read and {source.skipped:,} skipped, in {len(source.files):,} file(s)")
    for row in islice(rows(), shown):
        click.secho(f"\n{plain(row.origin)}", fg="cyan")
        click.echo("\n".join(preview.describe(row)))
        if tokenizer:
            for tokens in preview.sequences(row, tokenizer, last_only):
                click.secho(f"  {len(tokens.ids)} tokens, ⟦{sum(tokens.trained)} trained⟧", bold=True)
                click.echo(preview.coloured(tokens, tokenizer))
    if tokenizer:
        sample = rows(step=-(-total // _MEASURED))
        lengths = [max(len(tokens.ids) for tokens in preview.sequences(row, tokenizer, last_only)) for row in sample]
        click.secho(f"\nLength in tokens, of {len(lengths):,} rows out of {total:,}", bold=True)
        click.echo("\n".join(preview.histogram(lengths)))


def _to_energon(config: SourceConfig, context: Context, folder: Path, holdout: float, as_json: bool) -> None:
    from tp.data.energon.attachments import with_images
    from tp.data.energon.writer import write_shards

    source = Source(config, context, None, with_images)
    counts = write_shards(source, folder, holdout)
    for note in source.notes:
        click.echo(plain(note), err=True)
    report = {name: counts[name] for name in ("train", "val", "images")} | {"skipped": source.skipped}
    if as_json:
        click.echo(json.dumps({"dir": str(folder.absolute()), **report}))
    else:
        click.echo(f"wrote {plain(str(folder))}: " + ", ".join(f"{count:,} {name}" for name, count in report.items()))


def _json_row(row: Example, tokenizer: ChatTokenizer | None, last_only: bool) -> str:
    record = preview.as_record(row)
    if tokenizer:
        found = preview.sequences(row, tokenizer, last_only)
        record["tokens"] = [{"length": len(tokens.ids), "trained": sum(tokens.trained)} for tokens in found]
    text = json.dumps(record, default=str)
    # Python writes NaN and Infinity, which are not JSON.
    return json.dumps(json.loads(text, parse_constant=lambda _: None)) if "NaN" in text or "Infinity" in text else text
