"""`tp score`: a reward, tried on a file of completions."""

import json
import math
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import click
from pydantic import TypeAdapter

from tp.cli.data import source_config
from tp.cli.terminal import plain
from tp.config.schema import Context
from tp.config.secrets import masked
from tp.data.config import TokenizerConfig
from tp.data.files import find_files
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError, JobError
from tp.extend.reward import Completion
from tp.models import hub
from tp.rewards.code_tests import COLUMNS
from tp.rewards.config import RewardConfig, ScoringConfig, find_reward
from tp.rewards.from_source import FOLDER
from tp.rewards.scorer import Score, Scorer
from tp.rewards.trial import read_groups

_GROUPS_AT_ONCE, _ERRORS_SHOWN = 512, 10


@click.command()
@click.argument("file")
@click.option(
    "--reward",
    "name",
    required=True,
    help=f"A registered reward, {FOLDER}/FILE.py:FUNCTION, or package.module:FUNCTION.",
)
@click.option(
    "-o", "--option", "-s", "--set", "options", multiple=True, metavar="KEY=VALUE", help="An option of the reward."
)
@click.option("--timeout", type=click.FloatRange(0, 1e5, min_open=True), help="Seconds for one completion.")
@click.option("--model", help="Count tokens as this model does, and begin each reply as its chat template does.")
@click.option("--chat-template", help="With --model: a template, or its file, instead of the model's own.")
@click.option("--encoding", help="The file's text encoding, if it is not Unicode.")
@click.option("-n", "--rows", "shown", type=click.IntRange(0), default=20, help="How many rows to show.")
@click.option("--json", "as_json", is_flag=True, help="Print the list of scores.")
def score(
    file: str,
    name: str,
    options: tuple[str, ...],
    timeout: float | None,
    model: str | None,
    chat_template: str | None,
    encoding: str | None,
    shown: int,
    as_json: bool,
) -> None:
    """Try a reward on rows of completion and answer."""
    if timeout is not None and math.isnan(timeout):
        raise InputError("--timeout must be a number of seconds")
    if chat_template and not model:
        raise InputError("--chat-template needs --model")
    here = Path.cwd()
    context = Context(Path(), next((lab for lab in (here, *here.parents) if (lab / FOLDER).is_dir()), here))
    reward = RewardConfig(name=name, options=dict(_option(text, name, context) for text in options))
    reward.load(context)
    encoding = source_config(context, data_path=file, encoding=encoding).encoding
    files = find_files(file, Context(Path(), Path()))
    notes = list[str]()
    total = sum(map(len, read_groups(files, encoding, None, notes)))
    if not total:
        raise InputError(f"{file}: has no rows")
    groups = read_groups(files, encoding, _tokenizer(model, chat_template, context) if model else None, [])
    totals = list[float | None]()
    scored = list[float]()
    errors = list[str]()
    inapplicable = list[str]()
    try:
        with Scorer([reward], ScoringConfig(timeout_seconds=timeout), context, _show_traceback) as scorer:
            while batch := list(islice(groups, _GROUPS_AT_ONCE)):
                results = scorer.score([[completion for _, completion in group] for group in batch])
                for group, scores in zip(batch, results, strict=True):
                    for (origin, completion), result in zip(group, scores, strict=True):
                        if not as_json and len(totals) < shown:
                            click.echo(_line(origin, completion, result))
                        totals.append(result.total if result.parts else None)
                        if result.error:
                            errors.append(f"{origin}: {result.error}")
                        elif not result.parts:
                            inapplicable.append(origin)
                        else:
                            scored.append(result.total)
    except JobError as error:
        raise InputError(plain(f"{file}: {error}")) from None
    if not scored:
        needs = f"; it needs {COLUMNS}" if name == "code" else ""
        raise InputError(plain(errors[0] if errors else f"{file}: the reward returned None for every row{needs}"))
    for note in notes + errors[:_ERRORS_SHOWN]:
        click.echo(plain(note), err=True)
    if as_json:
        click.echo(json.dumps(totals))
    if errors or inapplicable or not as_json:
        summary = f"{total:,} rows: mean {fmean(scored):.4g}, least {min(scored):.4g}, most {max(scored):.4g}"
        if errors:
            summary += f"; {len(errors):,} error(s), which these numbers leave out"
        if errors and as_json:
            summary += ", and the list has as 0"
        if inapplicable:
            summary += plain(f"; it returned None for {len(inapplicable):,}, first for {inapplicable[0]}")
        click.echo(summary, err=as_json)


def _show_traceback(reward: str, text: str) -> None:
    for line in (f"The first failure of {reward}:", *masked(text).splitlines()):
        click.echo(plain(line), err=True)


def _tokenizer(model: str, chat_template: str | None, context: Context) -> ChatTokenizer:
    has_template = chat_template or hub.has_chat_template(hub.fetch_tokenizer(model, context))
    return ChatTokenizer(TokenizerConfig(chat_template=chat_template if has_template else "plain"), model, context)


def _option(text: str, reward: str, context: Context) -> tuple[str, Any]:
    """Text stays text where the schema takes it so. Anything else may be JSON."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"the option {text} has no value; write KEY=VALUE")
    field = find_reward(reward, context)[1].model_fields.get(key)
    declared: Any = field.annotation if field else Any
    with suppress(ValueError):
        if declared is not Any and value != "null":
            TypeAdapter(declared).validate_python(value)
            return key, value
    with suppress(ValueError):
        return key, json.loads(value)
    return key, value


def _line(origin: str, completion: Completion, result: Score) -> str:
    def tail(text: str, width: int) -> str:
        text = " ".join(text.split())
        return text if len(text) <= width else f"…{text[1 - width :]}"

    value = "error" if result.error else f"{result.total:.4g}" if result.parts else "None"
    answer = "" if completion.answer is None else f"  answer: {tail(completion.answer, 24)}"
    return plain(f"{value:>7}  {tail(origin, 24):<24}  {tail(completion.text, 48):<48}{answer}".rstrip())
