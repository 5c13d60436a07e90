"""Runs all checks of a submission. It keeps what it has found, so that the variants of a sweep share the work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from tp.cluster.profiles import Profile
from tp.config.incomplete import known_values
from tp.config.schema import READER, Finding, NotKnownYet, Section
from tp.data import hosted
from tp.data.arrow import NoReader
from tp.data.config import DataConfig
from tp.data.example import Example
from tp.data.splits import Splits, skim_data
from tp.envs.config import EnvironmentConfig
from tp.envs.task_config import TaskSpec, spec_of
from tp.inspection import code, model, rewards
from tp.inspection.lengths import dropped_share, length_findings
from tp.inspection.profile import nodes_differ
from tp.inspection.samples import sample_of
from tp.inspection.sources import source_findings
from tp.inspection.steps import loop_key, step_findings
from tp.inspection.tokens import TokenReport, TokenTrial, try_tokens
from tp.lab.resolve import Resolved
from tp.loop.method import MethodConfig
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.shapes import known_shape
from tp.rewards.config import RewardConfig
from tp.rewards.model import MODEL_REWARD
from tp.rl.config import RLConfig

_T = TypeVar("_T")
_S = TypeVar("_S", bound=Section)
_SCORED_ROWS = 8
_BLANK_ROW = Example([])


@dataclass(frozen=True)
class _Data:
    key: str
    config: DataConfig
    splits: Splits
    train: list[Example]
    validation: list[Example]
    """Samples of both."""


@dataclass(frozen=True)
class DataSize:
    rows: int | None
    """In an epoch, without those that are too long. None where the data is too large to count here."""
    validation_rows: int
    lengths: list[int]
    """Of some rows or, in RL, of their prompts. Empty where the tokenizer is not at hand."""
    common_prefix: int


class Inspector:
    def __init__(self) -> None:
        self._found: dict[str, Any] = {}

    def inspect(self, variants: Sequence[tuple[Resolved, Profile]]) -> list[list[Finding]]:
        """It checks what is at hand, so it is worth calling again after a download."""
        found = []
        for resolved, profile in variants:
            with ExitStack() as children:
                found.append(_Inspection(resolved, profile, self._found, children).findings())
        return found

    def splits(self, resolved: Resolved, profile: Profile) -> Splits | None:
        with suppress(NotKnownYet):
            if data := _Inspection(resolved, profile, self._found, ExitStack()).data():
                return data.splits
        return None

    def data_size(self, resolved: Resolved, profile: Profile) -> DataSize | None:
        """None where the data is not at hand."""
        with suppress(NotKnownYet):
            return _Inspection(resolved, profile, self._found, ExitStack()).data_size()
        return None


class _Inspection:
    """Of one variant. A check ends where it reads a value that only the node knows."""

    def __init__(self, resolved: Resolved, profile: Profile, found: dict[str, Any], children: ExitStack) -> None:
        self._resolved = resolved
        self._context = resolved.context
        self._method = as_method(resolved.config)
        self._nodes_differ = nodes_differ(profile)
        self._found = found
        self._children = children
        rewards = self._sections(RewardConfig)
        self._rewards = {key: one for key, one in rewards.items() if known_values(one).get("name") != MODEL_REWARD}
        """Those that can be tried here."""
        self._environments = self._sections(EnvironmentConfig)
        self._started: dict[str, code.RewardTrial] = {}
        self._report = TokenReport([])
        self._data: _Data | None = None

    def findings(self) -> list[Finding]:
        with suppress(NotKnownYet):
            self._start_children()
        findings: list[Finding] = []
        for check in (self._weights, self._rows, self._tokens, self._code, self._needs, self._steps):
            with suppress(NotKnownYet):
                findings.extend(check())
        return findings

    def _once(self, what: object, find: Callable[[], _T]) -> _T:
        key = repr(what)
        if key not in self._found:
            self._found[key] = find()
        found: _T = self._found[key]
        return found

    def _is_first(self, what: object) -> bool:
        mark = object()
        return self._once(what, lambda: mark) is mark

    def _sections(self, kind: type[_S]) -> dict[str, _S]:
        return {key: one for key, one in self._resolved.sections.items() if isinstance(one, kind)}

    def _start_children(self) -> None:
        """They import while this process reads the data."""
        for key, reward in self._rewards.items():
            if self._is_first(("started", _identity(reward))):
                self._reward_trial(key, reward)

    def _weights(self) -> Iterator[Finding]:
        for named in model.models_of(self._resolved).values():
            what = repr(("weights", named))
            if self._found.get(what) is None:
                self._found[what] = model.weight_findings(named, self._context)
            yield from self._found[what] or ()

    def data(self) -> _Data | None:
        """None also where it is yet to be downloaded, or cannot be read on this machine."""
        self._data = self._data or self._find_data()
        return self._data

    def _find_data(self) -> _Data | None:
        for key, config in self._sections(DataConfig).items():
            sources = (config.sources("train") | config.sources("validation")).values()
            if all(
                source.data_path or source._blank_rows() or hosted.saved_path(source, self._context).exists()
                for source in sources
            ):
                seed = self._method.requirements().loop.seed if self._method and config.split_by == "row" else 0
                with suppress(NoReader):
                    return self._once(("data", config, seed), partial(self._read, key, config, seed))
        return None

    def _read(self, key: str, config: DataConfig, seed: int) -> _Data:
        splits = skim_data(config, self._context, seed=seed, known=self._found)
        return _Data(
            key, config, splits, sample_of(splits.train, 200, 400_000), sample_of(splits.validation or (), 50, 100_000)
        )

    def _rows(self) -> Iterator[Finding]:
        if data := self.data():
            yield from (Finding(data.key, note, warning=True) for note in data.splits.notes)
            own = [row for row in data.splits.kinds if row.prefill or row.chat_template_kwargs]
            if own and self._method is None:
                message = (
                    f"{own[0].origin}: {self._resolved.recipe.name} ignores a row's prefill and template arguments"
                )
                yield Finding(data.key, message, warning=True)

    def _reward_trial(self, key: str, reward: RewardConfig) -> code.RewardTrial:
        if key not in self._started:
            trial = code.RewardTrial(key, reward, self._context, nodes_differ=self._nodes_differ)
            self._started[key] = self._children.enter_context(closing(trial))
        return self._started[key]

    def _tasks(self) -> dict[str, TaskSpec]:
        """A method that has no tasks uses all its rewards and environments on every row."""
        config = self._resolved.config
        if isinstance(config, RLConfig):
            return config._tasks()
        return {
            "": TaskSpec("", list(self._sections(RewardConfig).values()), next(iter(self._environments.values()), None))
        }

    def _rows_of(self, component: RewardConfig | EnvironmentConfig, rows: Sequence[Example]) -> list[Example]:
        """Those whose task has that reward or environment."""
        specs = self._tasks()
        return [row for row in rows if _has(spec_of(specs, row._task), component) or len(specs) == 1]

    def _code(self) -> Iterator[Finding]:
        data = self.data()

        def rows_of(component: RewardConfig | EnvironmentConfig) -> list[Example]:
            if data is None:
                return [] if self._sections(DataConfig) else [_BLANK_ROW]
            kinds, others = (self._rows_of(component, rows) for rows in (data.splits.kinds, data.train))
            return [*kinds[:_SCORED_ROWS], *others[:_SCORED_ROWS]]

        tried = {}
        for key, reward in self._rewards.items():
            what = (key, _identity(reward), data and data.config)
            tried[key] = reward, self._once(what, partial(self._try_reward, key, reward, rows_of(reward)))
        for key, component in (self._rewards | self._environments).items():
            yield from self._once(
                ("source", component.name), partial(list, source_findings(key, component, self._context))
            )
        found: list[Finding] = []
        for spec in self._tasks().values():
            own = {key: pair for key, pair in tried.items() if _has(spec, pair[0])}
            is_paid_otherwise = spec.environment is not None or len(own) < len(spec.rewards)
            found += rewards.score_findings(own, is_paid_otherwise=is_paid_otherwise)
        yield from dict.fromkeys(found)
        for key, environment in self._environments.items():
            for row in rows_of(environment)[:1]:
                trial = code.environment_findings(key, environment, row, self._context, nodes_differ=self._nodes_differ)
                yield from self._once((key, _identity(environment), data and data.config), partial(list, trial))

    def _try_reward(self, key: str, reward: RewardConfig, rows: list[Example]) -> code.RewardScores:
        prompts = self._method and self._method._rows_in_a_step()
        group_size = self._method.requirements().samples // prompts if self._method and prompts else 2
        with closing(self._reward_trial(key, reward)) as trial:
            return trial.run(rows, max(2, group_size))

    def _has_tokenizer(self) -> bool:
        if self._method is None or not find_spec("tokenizers"):
            return False
        policy = self._method.policy
        return hub.tokenizer_at_hand(policy.tokenizer.name or policy.model_name, self._context) is not None

    def _tokens(self) -> Iterator[Finding]:
        if self._method is None:
            return
        policy = self._method.policy
        if not self._has_tokenizer():
            yield from model.missing_tokenizer(policy, self._context)
            return
        self._report = self._token_report(self._method)
        yield from self._report.findings
        yield from length_findings(self._report, policy, has_environment=bool(self._environments))

    def _token_report(self, method: MethodConfig) -> TokenReport:
        data, policy = self.data(), method.policy
        last_only = method.requirements().loop.trains_last_turn_only
        what = (policy.model_name, policy.tokenizer, last_only, bool(self._environments), data and data.config)
        return self._once(what, partial(self._try_tokens, method, data, last_only))

    def data_size(self) -> DataSize | None:
        data = self.data()
        if data is None or self._method is None:
            return None
        policy, rows = self._method.policy, data.splits.epoch_rows
        report = self._token_report(self._method) if self._has_tokenizer() else TokenReport([])
        lengths = report.train
        return DataSize(
            rows=rows and round(rows * (1 - dropped_share(lengths, policy))),
            validation_rows=len(data.splits.validation or ()),
            lengths=[length for length in lengths if length <= policy.max_total_sequence_length],
            common_prefix=report.common_prefix,
        )

    def _try_tokens(self, method: MethodConfig, data: _Data | None, last_only: bool) -> TokenReport:
        name = method.policy.model_name
        shape = known_shape(name, self._context)
        trial = TokenTrial(
            tokenizer=method.policy.tokenizer,
            model_name=name,
            context=replace(self._context, _reader=READER),  # so that an older run too hears what its template drops
            model_folder=hub.cached_folder(name, self._context),
            vocabulary=shape.vocab if shape else None,
            need=data.config.need if data else None,
            last_only=last_only,
            has_environment=bool(self._environments),
        )
        if data and data.config.need:
            kinds, train, validation = (
                [row for row in rows if row.messages] for rows in (data.splits.kinds, data.train, data.validation)
            )
            trial = replace(trial, kinds=kinds, train=train, validation=validation)
        return try_tokens(trial)

    def _needs(self) -> Iterator[Finding]:
        if data := self.data():
            specs = self._tasks()
            asked = [row for row in data.train if spec_of(specs, row._task).environment is None]
            for key, reward in self._rewards.items():
                if rows := self._rows_of(reward, asked):
                    yield from rewards.data_findings(key, reward, rows, self._report.thinking)

    def _steps(self) -> Iterator[Finding]:
        if self._method is None or not (key := loop_key(self._resolved.config, self._method.requirements().loop)):
            return
        data = self.data()
        dropped = dropped_share(self._report.train, self._method.policy)
        if dropped < 1:
            yield from step_findings(self._method, key, data.splits if data else None, dropped)


def _has(spec: TaskSpec, component: RewardConfig | EnvironmentConfig) -> bool:
    return any(one is component for one in (*spec.rewards, spec.environment))


def _identity(component: RewardConfig | EnvironmentConfig) -> object:
    """A sweep over a number does not load the code again."""
    return component.name, {key: value for key, value in component.options.items() if type(value) not in (int, float)}
