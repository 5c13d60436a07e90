"""The settings of an evaluation: those of the run, under the command's flags and ``--set``."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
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
from tp.data.config import TokenizerConfig
from tp.data.splits import skim_data
from tp.envs.config import EnvironmentConfig, find_environment
from tp.envs.task_checks import check_tasks
from tp.envs.task_config import ListedTask, TaskData, TaskSpec, spec_of, task_specs
from tp.errors import InputError
from tp.inference.config import GenerationConfig
from tp.inspection.code import COMPARING
from tp.lab.snapshot import Snapshot
from tp.models import hub
from tp.models.config import OverridesModel
from tp.models.faults import require_faithful
from tp.models.revisions import with_revisions
from tp.models.shapes import check_sampling, read_shape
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
    correct: Literal["answer", "full_marks"] = setting(
        "full_marks", "answer judges as val/accuracy does, which is the default for a run that has that as a share."
    )
    seed: int = setting(42, "The seed of every random draw.", ge=0)

    def check(self, context: Context) -> Iterable[Finding]:
        if self.samples > 1 and self.temperature == 0:
            yield Finding("temperature", f"at 0 all {self.samples} samples are the same; raise it, or take one sample")


class EvalPolicy(OverridesModel):
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "bfloat16", "float32"] = setting("auto", "auto is bfloat16 on a GPU, else float32.")
    max_total_sequence_length: int = setting(1024, "Most tokens in a prompt and its response.", ge=2)
    generation: GenerationConfig = GenerationConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        wrong_overrides = self.override_findings(context)
        yield from wrong_overrides
        check_sampling(None if wrong_overrides else self.known_shape(context))
        yield from self.tokenizer.check_model(self.model_name, context)
        size = self.generation.vllm_cfg.tensor_parallel_size
        if isinstance(size, int) and (context.devices or size) % size:
            key = "generation.vllm_cfg.tensor_parallel_size"
            yield Finding(key, f"{size} does not divide the profile's {context.devices} devices; lower it with -s")

    def fetch(self, context: Context) -> None:
        folder = hub.fetch_model(self.model_name, context)
        shape = read_shape(folder, self.hf_config_overrides)
        check_sampling(shape)
        if context._reader > 1:
            require_faithful(folder, shape)
        hub.fetch_tokenizer(self.tokenizer.name or self.model_name, context)


class EvalConfig(Section):
    eval: EvalOptions = EvalOptions()
    policy: EvalPolicy
    data: TaskData | None = None
    environment: EnvironmentConfig | None = None
    rewards: list[RewardConfig] = setting([RewardConfig(name="math")], "They add up by weight.")
    scoring: ScoringConfig = ScoringConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        yield from check_tasks(self.data, self.rewards, self.environment, context)
        for task in self.tasks().values():
            if any(reward.is_model for reward in task.rewards):
                yield Finding(f"{task.key}rewards", f"{ONLY_IN_TRAINING}; name others with --reward")

    def tasks(self) -> dict[str, TaskSpec]:
        return task_specs(self.data, self.rewards, self.environment)

    def fetch(self, context: Context) -> None:
        """A broken row is found before the queue."""
        if not self.data:
            return
        with suppress(NoReader):
            rows, tasks = skim_data(self.data, context, seed=0).kinds, self.tasks()
            for task in tasks.values():
                own = [row for row in rows if spec_of(tasks, row._task) is task]
                comparing = [reward.name for reward in task.rewards if reward.name in COMPARING]
                if own and comparing and all(row.answer is None for row in own):
                    lack = f"{own[0].origin}: has no answer for the reward {comparing[0]}"
                    raise InputError(f"{lack}; name another with --reward, or give the set the name of its task")


def settings(task: Evaluation, devices: int, *, on_node: bool) -> tuple[EvalConfig, Context]:
    if not task.subject.run:
        if not (task.environment or task.files):
            raise InputError("a model has no data of its own; give some with --data FILE, or --environment, or --tasks")
        values = {"policy": {"model_name": task.subject.model}}
        return settings_from(task, values, Context(Path(task.lab), Path(task.lab)), devices, on_node=on_node)
    run = Run(Path(task.subject.run))
    values = run.config().values
    if "model_name" not in values["policy"]:
        values = policy_values(task.subject.training()[0])
    snapshot = Snapshot.read(run.home / "snapshot")
    snapshot.experiment()  # for its plugins
    return settings_from(task, values, snapshot.context(), devices, on_node=on_node)


def policy_values(config: Any) -> dict[str, Any]:
    """For a method that has other names for the policy's keys."""
    own = EvalPolicy.model_construct(**{key: value for key, value in config.policy if key in EvalPolicy.model_fields})
    return {"policy": own.model_dump(warnings=False)}


def settings_from(
    task: Evaluation, values: dict[str, Any], context: Context, devices: int, *, on_node: bool
) -> tuple[EvalConfig, Context]:
    """``values`` are the run's config."""
    if task.environment:
        values = _in_environment(values, task.environment, bool(task.files), context)
    inherited = _inherited(values, task)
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


def _inherited(values: dict[str, Any], task: Evaluation) -> dict[str, Any]:
    own_data = bool(task.files)
    taken = {key: values[key] for key in ("data", "environment", "rewards", "scoring") if values.get(key) is not None}
    if not (taken.get("rewards") or "environment" in taken):  # distillation needs none
        taken.pop("rewards", None)
    taken["policy"] = {key: value for key, value in values["policy"].items() if key in EvalPolicy.model_fields}
    data = taken.get("data", {})
    if data.get("backend") == "energon" and not own_data:
        raise InputError("the run's data is in shards, which `tp eval` does not read; give a file with --data FILE")
    data = {key: value for key, value in data.items() if key in TaskData.model_fields}
    data = _without_overridden(data, task.overrides)
    if any(isinstance(section, dict) and section.get("val_accuracy") == "correct" for section in values.values()):
        taken["eval"] = {"correct": "answer"}
    taken["data"] = {"split_by": "row"} | data if data else None  # a run that is older than the key
    cuts = any(source.get("split_validation_size") for source in _entries(data, "train"))
    validates = data.get("validation") or data.get("holdout") or cuts
    if own_data:
        taken["data"] = {"default": data.get("default", {})}
        if task.sets:  # one that has the name of a task of the run is scored as that
            named = [
                one for part in ("tasks", "train", "validation") for one in _entries(data, part) if one.get("name")
            ]
            taken["data"]["tasks"] = [{key: one[key] for key in ListedTask.model_fields if key in one} for one in named]
            taken["data"]["train"] = [{"name": name, "data_path": file} for name, file in task.sets]
    elif not validates and (data or "environment" not in taken):
        raise InputError("the run has no validation data; give some with `tp eval --data FILE`")
    return taken


def _entries(data: dict[str, Any], part: str) -> list[dict[str, Any]]:
    given = data.get(part) or []
    return given if isinstance(given, list) else [given]


def _without_overridden(data: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A flag, or its key in ``--set``, holds for every task."""
    flags = {"rewards=": "rewards", "--environment=": "environment", "--max-new-tokens=": "max_new_tokens"}
    flags |= {"environment.name=": "environment", "policy.generation.max_new_tokens=": "max_new_tokens"}
    keys = {key for flag, key in flags.items() if any(override.startswith(flag) for override in overrides)}
    data = deepcopy(data)
    for entry in (one for part in ("tasks", "train", "validation") for one in _entries(data, part)):
        for key in keys:
            entry.pop(key, None)
    return data
