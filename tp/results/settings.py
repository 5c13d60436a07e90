"""The settings of an evaluation: those of the run, under the command's flags and ``--set``."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from tp.config.layers import read_overrides
from tp.config.node import Node, Place, merge
from tp.config.problems import refuse
from tp.config.schema import Context, Finding, Section, setting
from tp.config.validation import run_checks, validate_node
from tp.data.arrow import NoReader
from tp.data.config import PromptData, TokenizerConfig
from tp.data.splits import skim_data
from tp.envs.config import EnvironmentConfig, check_single_player, find_environment
from tp.errors import InputError
from tp.inference.config import GenerationConfig
from tp.inspection.code import COMPARING
from tp.lab.snapshot import Snapshot
from tp.models import hub
from tp.models.faults import require_faithful
from tp.models.revisions import NamesModel, with_revisions
from tp.models.shapes import check_sampling, known_shape, read_shape
from tp.results.tasks import Evaluation
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.model import ONLY_IN_TRAINING
from tp.runs.run import Run

FLAGS = {
    "data": "data.train.data_path",
    "environment": "environment.name",
    "samples": "eval.samples",
    "limit": "eval.limit",
    "temperature": "eval.temperature",
    "max-new-tokens": "policy.generation.max_new_tokens",
}


class EvalOptions(Section):
    samples: int = setting(1, "Responses for each prompt: the largest k of pass@k.", ge=1)
    temperature: float | None = setting(None, "0 is greedy; null is 0 for one sample, and otherwise 1.", ge=0)
    limit: int | None = setting(None, "Most rows to score; null is all.", ge=1)
    pass_mark: float | None = setting(None, "The reward that counts as correct; null is full marks.")
    seed: int = setting(42, "The seed of every random draw.", ge=0)

    def check(self, context: Context) -> Iterable[Finding]:
        if self.samples > 1 and self.temperature == 0:
            yield Finding("temperature", f"at 0 all {self.samples} samples are the same; raise it, or take one sample")


class EvalPolicy(NamesModel):
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "bfloat16", "float32"] = setting("auto", "auto is bfloat16 on a GPU, else float32.")
    max_total_sequence_length: int = setting(1024, "Most tokens in a prompt and its response.", ge=2)
    generation: GenerationConfig = GenerationConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        check_sampling(known_shape(self.model_name, context))
        yield from self.tokenizer.check_model(self.model_name, context)
        size = self.generation.vllm_cfg.tensor_parallel_size
        if isinstance(size, int) and (context.devices or size) % size:
            key = "generation.vllm_cfg.tensor_parallel_size"
            yield Finding(key, f"{size} does not divide the profile's {context.devices} devices; lower it with -s")

    def fetch(self, context: Context) -> None:
        folder = hub.fetch_model(self.model_name, context)
        shape = read_shape(folder)
        check_sampling(shape)
        if context._reader > 1:
            require_faithful(folder, shape)
        hub.fetch_tokenizer(self.tokenizer.name or self.model_name, context)


class EvalConfig(Section):
    eval: EvalOptions = EvalOptions()
    policy: EvalPolicy
    data: PromptData | None = None
    environment: EnvironmentConfig | None = None
    rewards: list[RewardConfig] = setting([RewardConfig(name="math")], "They add up by weight.")
    scoring: ScoringConfig = ScoringConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        yield from check_single_player(self.environment, self.rewards, context, has_data=self.data is not None)
        if any(reward.is_model for reward in self.rewards):
            yield Finding("rewards", f"{ONLY_IN_TRAINING}; name others, as with -s 'rewards=[math]'")

    def fetch(self, context: Context) -> None:
        """A broken row is found before the queue."""
        if self.data:
            with suppress(NoReader):
                rows = skim_data(self.data, context, seed=0).kinds
                comparing = [reward.name for reward in self.rewards if reward.name in COMPARING]
                if comparing and all(row.answer is None for row in rows):
                    raise InputError(
                        f"the rows have no answers for the reward {comparing[0]}; name another with --reward"
                    )


def on_own_data(task: Evaluation) -> bool:
    """Whether it scores the file of ``--data``, and not the run's validation rows."""
    return any(override.startswith("--data=") for override in task.overrides)


def settings(task: Evaluation, devices: int, *, on_node: bool) -> tuple[EvalConfig, Context]:
    if task.subject.run:
        run = Run(Path(task.subject.run))
        values = run.config().values
        if "model_name" not in values["policy"]:  # the method has other names for these keys
            policy = task.subject.training()[0].policy
            own = EvalPolicy.model_construct(**{key: value for key, value in policy if key in EvalPolicy.model_fields})
            values = {"policy": own.model_dump(warnings=False)}
        snapshot = Snapshot.read(run.home / "snapshot")
        snapshot.experiment()  # for its plugins
        context = snapshot.context()
    else:
        values = {"policy": {"model_name": task.subject.model}}
        context = Context(Path(task.lab), Path(task.lab))
    if named := [flag.partition("=")[2] for flag in task.overrides if flag.startswith("--environment=")]:
        values = _in_environment(values, named[0], on_own_data(task), context)
    elif not (task.subject.run or on_own_data(task)):
        raise InputError("a model has no data of its own; give some with --data FILE, or --environment, or --tasks")
    inherited = inherited_settings(values, on_own_data(task))
    layers, problems = read_overrides(task.overrides, EvalConfig, FLAGS)
    node = reduce(merge, layers, Node.of(inherited, Place("tp eval")))
    validated = validate_node(node, EvalConfig, os.environ, on_node)
    context = with_revisions(replace(context, devices=devices), validated.certain)
    problems += [*validated.problems, *run_checks(validated.certain, node, context)]
    if not all(problem.warning for problem in problems):
        raise refuse(problems)
    config: Any = validated.config
    return config, context


def _in_environment(values: dict[str, Any], name: str, own_data: bool, context: Context) -> dict[str, Any]:
    """The run's environment gives way to another. So do its data and rewards, unless the other has use for data."""
    own = values.get("environment")
    if name == (own.get("name") if isinstance(own, dict) else own):
        return values
    if own_data or find_environment(name, context)[0].needs_data:
        return values | {"environment": {"name": name}, "rewards": values.get("rewards") or None}
    return values | {"environment": {"name": name}, "data": None, "rewards": []}


def inherited_settings(values: dict[str, Any], own_data: bool) -> dict[str, Any]:
    taken = {key: values[key] for key in ("data", "environment", "rewards", "scoring") if values.get(key) is not None}
    if not (taken.get("rewards") or "environment" in taken):  # distillation needs none
        taken.pop("rewards", None)
    taken["policy"] = {key: value for key, value in values["policy"].items() if key in EvalPolicy.model_fields}
    data = taken.get("data", {})
    if data.get("backend") == "energon" and not own_data:
        raise InputError("the run's data is in shards, which `tp eval` does not read; give a file with --data FILE")
    data = {key: value for key, value in data.items() if key in PromptData.model_fields}
    taken["data"] = {"split_by": "row"} | data if data else None  # a run that is older than the key
    sources: Any = data.get("train") if isinstance(data.get("train"), list) else [data.get("train") or {}]
    validates = data.get("validation") or data.get("holdout") or any(s.get("split_validation_size") for s in sources)
    if own_data:
        taken["data"] = {"default": data.get("default", {})}
    elif not validates and (data or "environment" not in taken):
        raise InputError("the run has no validation data; give some with `tp eval --data FILE`")
    return taken
