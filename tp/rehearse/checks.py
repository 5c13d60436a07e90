"""What a rehearsal can find out before the engines start: the rewards, the environment, the data and its tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from statistics import fmean
from typing import Any

from tp.config.schema import Context, NotKnownYet
from tp.config.validation import sections
from tp.data.config import DataConfig
from tp.data.example import Example
from tp.data.splits import Splits, open_data
from tp.data.tokens import ChatTokenizer, Tokens
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import EnvironmentPool
from tp.envs.task_config import TaskSpec, spec_of
from tp.errors import InputError, JobError
from tp.extend.reward import Completion
from tp.inspection.probes import short_answer
from tp.inspection.samples import own_reply
from tp.inspection.tokens import encoded
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.rehearse.report import ReportLine
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Scorer
from tp.rl.config import RLConfig

_SCORED, _MEASURED = 32, 500


def fetch(config: Any, context: Context) -> None:
    """All that the job will read, but for the model's weights."""
    policy = config.policy
    hub.fetch_config(policy.model_name, context)
    hub.fetch_tokenizer(policy.tokenizer.name or policy.model_name, context)
    for _, section in sections(config):
        with suppress(NotKnownYet):
            if section is not policy:
                section.fetch(context)


def examine(config: Any, context: Context) -> Iterator[ReportLine]:
    """The quickest first: nothing before the tokenizer needs torch."""
    parts = [section for _, section in sections(config)]
    for environment in (part for part in parts if isinstance(part, EnvironmentConfig)):
        found, options = environment.load(context)
        environment.require_runnable(context)
        EnvironmentPool(found.name, found.factory, options, environment.step_timeout_seconds).close()
        yield ReportLine(check="environment", detail=f"{environment.name} loads")
    method = as_method(config)
    assert method is not None
    loop = method.requirements().loop
    data = method.data
    rewards = [part for part in parts if isinstance(part, RewardConfig)]
    scoring = next((part for part in parts if isinstance(part, ScoringConfig)), ScoringConfig())
    specs = config._tasks() if isinstance(config, RLConfig) else {"": TaskSpec("", rewards, None)}
    splits = open_data(data, context, seed=loop.seed) if isinstance(data, DataConfig) else None
    if splits:
        yield _counts(splits)
    rows = _spread(splits.train, _SCORED) if splits else []
    rows += [row for row in splits.kinds if row._task and row not in rows] if splits else []
    for spec in specs.values():
        if own := [reward for reward in spec.rewards if not reward.is_model]:
            with Scorer(own, scoring, context) as scorer:
                if scored := [row for row in rows if row.messages and spec_of(specs, row._task) is spec]:
                    line = _references(scorer, scored)
                    yield line.but(detail=f"{spec.name}: {line.detail}") if spec.name else line
    tokenizer = ChatTokenizer(config.policy.tokenizer, config.policy.model_name, context)
    ends = ", ".join(tokenizer.decode([token], keep_end=True) for token in tokenizer.end_ids)
    yield ReportLine(check="tokenizer", detail=f"its chat template renders, and a reply ends with {ends or 'no token'}")
    if splits:
        assert isinstance(data, DataConfig)
        last_only = loop.trains_last_turn_only
        yield from _Lengths(tokenizer, data.need, last_only, config.policy.max_total_sequence_length).measure(splits)


def _spread(rows: Sequence[Example], most: int) -> list[Example]:
    count = min(most, len(rows))
    return [rows[i * len(rows) // count] for i in range(count)]


def _counts(splits: Splits) -> ReportLine:
    counts = {"train_rows": len(splits.train), "validation_rows": len(splits.validation or ())}
    detail = "{train_rows:,} rows to train on, {validation_rows:,} to validate on".format(**counts)
    status: Any = "warning" if splits.notes else "passed"
    return ReportLine(check="data", status=status, detail="; ".join([detail, *splits.notes]), figures=counts)


def _references(scorer: Scorer, rows: list[Example]) -> ReportLine:
    """Rows without a reference are scored too, to see that the reward can read them."""

    def reference(row: Example) -> str | None:
        """A list of accepted answers is no reply."""
        return short_answer(row) if (row.answer or "").startswith(("[", "{")) else own_reply(row) or row.answer

    texts = [reference(row) or "I do not know." for row in rows]
    # A group has at least two samples, and a reward of whole groups may rely on that.
    groups = [
        [Completion(text, row.prompt, row.answer, row.extra, len(text.split()), False)] * 2
        for row, text in zip(rows, texts, strict=True)
    ]
    scored = list(zip(rows[:1], scorer.score(groups[:1]), strict=True))  # alone, to name the row if all fail
    scored += [] if scored[0][1][0].error else zip(rows[1:], scorer.score(groups[1:]), strict=True)
    for row, (score, _) in scored:
        if score.error:
            columns = f"; besides prompt and answer, that row has the columns {list(row.extra)}"
            hint = columns if "KeyError" in score.error else ""
            raise JobError(f"{row.origin}: the reward {score.error}{hint}")
    totals = [score.total for row, (score, _) in scored if reference(row) and score.parts]
    if not totals:
        return ReportLine(check="rewards", detail=f"they run on {len(rows)} rows, which have no reference answers")
    figures = {"mean": fmean(totals), "least": min(totals), "most": max(totals), "answers": len(totals)}
    detail = "{answers} reference answers score {mean:.3g} on average, from {least:.3g} to {most:.3g}".format(**figures)
    if max(totals) <= 0:
        doubt = "no reference is rewarded, so check that the reward and the data agree on the answer's form"
        return ReportLine(check="rewards", status="warning", detail=f"{detail}: {doubt}", figures=figures)
    return ReportLine(check="rewards", detail=detail, figures=figures)


class _Lengths:
    def __init__(self, tokenizer: ChatTokenizer, need: str | None, last_only: bool, limit: int) -> None:
        self._tokenizer = tokenizer
        self._need = need
        self._last_only = last_only
        self._limit = limit

    def measure(self, splits: Splits) -> Iterator[ReportLine]:
        self._fitting(splits.validation or ())
        rows, fitting = self._fitting(splits.train)
        if not rows:  # they are only seeds
            return
        share = 1 - len(fitting) / rows
        noun = "prompts" if self._need == "prompts" else "rows"
        status: Any = "warning" if share > 0.05 else "passed"
        detail = f"{share:.1%} of {rows} {noun} are over the limit of {self._limit} tokens, and would be dropped"
        yield ReportLine(check="lengths", status=status, detail=detail, figures={"over_limit": share, "rows": rows})
        if self._need != "prompts":  # there the trained tokens are yet to be sampled
            tokens = fitting[0]
            runs = groupby(zip(tokens.trained, tokens.ids, strict=True), key=lambda pair: pair[0])
            sample = [(self._tokenizer.decode([i for _, i in run], keep_end=True), trained) for trained, run in runs]
            detail = f"{sum(tokens.trained)} of its {len(tokens.ids)} tokens are trained"
            yield ReportLine(check="sample", detail=detail, sample=tuple(sample))

    def _fitting(self, split: Sequence[Example]) -> tuple[int, list[Tokens]]:
        rows = [row for row in _spread(split, _MEASURED) if row.messages]
        sequences = [encoded(self._tokenizer, row, self._need, self._last_only) for row in rows]
        # A prompt must leave room for one token of the response.
        lengths = [max(len(one.ids) for one in each) + (self._need == "prompts") for each in sequences]
        fitting = [each[0] for each, length in zip(sequences, lengths, strict=True) if length <= self._limit]
        if rows and not fitting:
            which = f"all {len(rows)} {'prompts' if self._need == 'prompts' else 'rows'}"
            if len(rows) < len(split):
                which += " that were tried"
            raise InputError(
                f"{which}, from {rows[0].origin} on, are too long: "
                f"the shortest needs {min(lengths)} tokens, and the limit is {self._limit}; "
                "raise policy.max_total_sequence_length"
            )
        return len(rows), fitting
