"""The settings that all RL methods share, under NeMo-RL's key names."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import NonNegativeInt

from tp.config.changes import changed_in
from tp.config.schema import Context, Finding, NotKnownYet, Section, setting, unused_while_off
from tp.envs.config import EnvironmentConfig
from tp.envs.task_checks import check_tasks
from tp.envs.task_config import TaskData, TaskSpec, task_specs
from tp.errors import InputError, suggest
from tp.loop.config import CheckpointingConfig, LoopConfig, SampledPolicyConfig
from tp.loop.method import MethodConfig, ModelSpec, Requirements
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.correctness import pass_marks
from tp.rewards.pass_rates import rate_name, sizes_of_k
from tp.rewards.scorer import by_part_name
from tp.rl import loss_config
from tp.rl.code import read_function
from tp.rl.curriculum import CurriculumConfig
from tp.rl.loss_config import PolicyLossConfig
from tp.rl.signal import SIGNAL_CHECKS

_EXTRAS = ("advantage", "sampled", "old", "reference", "age")


class RewardShapingConfig(Section):
    enabled: bool = setting(False, "Lower the reward of responses that come close to the length limit.")
    overlong_buffer_length: int = setting(128, "The penalty starts this many tokens before the limit.", ge=1)
    overlong_buffer_penalty: float = setting(1.0, "The penalty at the limit.", ge=0)
    max_response_length: int | None = setting(
        None, "The length limit of the penalty; null is the longest response.", ge=1
    )

    def check(self, context: Context) -> Iterable[Finding]:
        return unused_while_off(self)


class AsyncConfig(Section):
    enabled: bool = setting(False, "A separate rollout pool samples later steps while the trainer trains.")
    max_trajectory_age_steps: int = setting(1, "Most steps by which a sample's weights lag the trainer's.", ge=1)

    def check(self, context: Context) -> Iterable[Finding]:
        return unused_while_off(self)


class PartialRolloutsConfig(Section):
    enabled: bool = setting(
        False, "A step trains on the groups that are complete. The others pause, and go on under the new weights."
    )
    oversampling: float = setting(2.0, "Groups in flight, as a multiple of num_prompts_per_step.", gt=1)
    max_trajectory_age_steps: int = setting(
        3, "Most steps by which a token's weights lag the trainer's. A step waits for a group that is this old.", ge=1
    )

    def check(self, context: Context) -> Iterable[Finding]:
        yield from unused_while_off(self)
        most = self.max_trajectory_age_steps + 1
        if self.enabled and self.oversampling > most:
            message = f"begins more groups than can be trained within max_trajectory_age_steps; lower it to {most}"
            yield Finding("oversampling", f"{message}, or raise that")


class RLLoopConfig(LoopConfig):
    """What a step samples. A method's own section (``grpo``, ``ppo``) extends it."""

    num_prompts_per_step: int = setting(32, "Prompts in one rollout.", ge=1, often=True)
    num_generations_per_prompt: int = setting(1, "Samples for each prompt: the size of a group.", ge=1, often=True)
    use_dynamic_sampling: bool = setting(False, "Drop groups whose rewards are all equal, and sample more.")
    dynamic_sampling_max_gen_batches: int = setting(
        10, "Most groups that are sampled for one step, in batches of num_prompts_per_step.", ge=1
    )
    overlong_filtering: bool = setting(False, "Leave truncated responses out of the loss.")
    samples_to_log: NonNegativeInt | Literal["all"] = setting(
        8,
        "Responses to keep from each step and each validation: the best, the worst, and one for each other prompt. "
        "0 keeps nothing, and `all` keeps every rollout, compressed.",
    )
    groups_to_log: int = setting(
        1, "Whole groups to keep besides, from each step: those with the best responses.", ge=0
    )
    val_num_generations_per_prompt: int = setting(1, "Samples for each validation prompt, for avg@k and pass@k.", ge=1)
    val_accuracy: Literal["correct", "reward"] = changed_in(
        "tp/grpo",
        "1.2",
        setting("correct", "What val/accuracy is: the share of correct responses, or their mean total reward."),
        before="reward",
    )
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    async_grpo: AsyncConfig = AsyncConfig()
    partial_rollouts: PartialRolloutsConfig = PartialRolloutsConfig()
    curriculum: CurriculumConfig | None = setting(None, "Chooses and weighs the prompts by their results.")

    @property
    def max_age(self) -> int:
        """The most steps by which a trained token's weights lag the trainer's."""
        if self.partial_rollouts.enabled:
            return self.partial_rollouts.max_trajectory_age_steps
        return self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0

    @property
    def groups_in_flight(self) -> int:
        partial = self.partial_rollouts.oversampling if self.partial_rollouts.enabled else 1
        ahead = self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0
        return math.ceil(self.num_prompts_per_step * max(partial, 1 + ahead))

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if self.samples_to_log in (0, "all") and self.groups_to_log > 1:
            yield Finding("groups_to_log", f"does nothing while samples_to_log is {self.samples_to_log}", warning=True)
        if self.use_dynamic_sampling and self.num_generations_per_prompt == 1:
            message = "would drop every group, as each has one sample; raise num_generations_per_prompt"
            yield Finding("use_dynamic_sampling", message)
        if self.async_grpo.enabled and self.max_age < (ahead := self.async_grpo.max_trajectory_age_steps):
            message = f"is below async_grpo.max_trajectory_age_steps ({ahead}), which the pool works ahead; raise it"
            yield Finding("partial_rollouts.max_trajectory_age_steps", message)

    def miniature(self) -> dict[str, Any]:
        """A random model never ends its response, so a filter on length would leave nothing to train."""
        sizes = {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "dynamic_sampling_max_gen_batches": 2}
        sizes["val_num_generations_per_prompt"] = min(2, self.val_num_generations_per_prompt)
        return super().miniature() | sizes | {"overlong_filtering": False, "samples_to_log": 8, "groups_to_log": 1}


class RouterReplayConfig(Section):
    enabled: bool = setting(False, "Have the trainer use the experts that the sampler chose for each token.")


class RLPolicyConfig(SampledPolicyConfig):
    train_global_batch_size: int | None = setting(
        None, "Samples in one optimizer update; null is the whole rollout.", ge=1
    )
    router_replay: RouterReplayConfig = RouterReplayConfig()

    def _replays_routes(self) -> bool:
        return self.router_replay.enabled

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        if not self.router_replay.enabled:
            return
        with suppress(InputError):  # the model's own check reports that
            shape = self.known_shape(context)
            if shape and not shape.experts:
                yield Finding("router_replay.enabled", f"{self.model_name} has no experts to route to; remove it")
        for name in sorted({"enable_prefix_caching", "async_scheduling"}.intersection(self.generation.vllm_kwargs)):
            if name == "enable_prefix_caching" or context.device == "cpu":
                yield Finding(f"generation.vllm_kwargs.{name}", "tp must set it for router replay; remove it")

    def miniature(self) -> dict[str, Any]:
        return super().miniature() | {"train_global_batch_size": self.train_global_batch_size and 2}


class RankedByAccuracy(CheckpointingConfig):
    metric_name: str | None = setting("val/accuracy", "The metric that ranks checkpoints; null ranks by step.")
    higher_is_better: bool = setting(True, "Whether a larger value of metric_name is better.")


class RLConfig(MethodConfig):
    """The root of an RL method's config. A subclass adds a section of its own, which is an `RLLoopConfig`."""

    needs_rewards: ClassVar[bool] = True
    extras: ClassVar[tuple[str, ...]] = ()
    """Those that the method gives its trajectories, beside ``advantage``. A user's loss may read them."""

    loss_fn: PolicyLossConfig = PolicyLossConfig()
    policy: RLPolicyConfig
    data: TaskData | None = setting(None, "The prompts. Only a run with an environment can do without.")
    environment: EnvironmentConfig | None = setting(None, "Makes each sample an episode of several turns.")
    rewards: list[RewardConfig] = setting(
        [RewardConfig(name="math")], "The rewards, which add up by weight.", often=True
    )
    scoring: ScoringConfig = ScoringConfig()
    if TYPE_CHECKING:  # a subclass may go back to that
        checkpointing: CheckpointingConfig
    else:
        checkpointing: RankedByAccuracy = RankedByAccuracy()

    def models(self) -> Mapping[str, ModelSpec]:
        """The method's models beside the policy and its reference, by role."""
        return {}

    def requirements(self) -> Requirements:
        loop = self._loop()
        reward_models = {
            role: ModelSpec(name, "scalar", _own_tokenizer=True) for role, name in self._reward_models().items()
        }
        return Requirements(
            loop=loop,
            samples=loop.num_prompts_per_step * loop.num_generations_per_prompt,
            reference=self.loss_fn.needs_reference,
            models={**self.models(), **reward_models},
        )

    def check(self, context: Context) -> Iterable[Finding]:
        checks = (self._check_sources, self._check_batch, self._check_async, self._check_correction)
        of_metrics = (self._check_metric, self._check_task_metric)
        for check in (*checks, self._check_loss_function, self._check_curriculum, *of_metrics):
            with suppress(NotKnownYet):
                yield from check(context)
        for signal_check in SIGNAL_CHECKS:
            with suppress(NotKnownYet):
                yield from signal_check(self)

    def miniature(self) -> dict[str, Any]:
        """Each task is in each step."""
        loop, tasks = self._loop(), len(self._tasks())
        if tasks <= 2:
            return {}
        return {self._loop_key(): loop.model_copy(update=loop.miniature() | {"num_prompts_per_step": tasks})}

    def _tasks(self) -> dict[str, TaskSpec]:
        return task_specs(self.data, self.rewards, self.environment)

    def _is_scored(self) -> bool:
        return any(task.rewards or task.environment for task in self._tasks().values())

    @classmethod
    def _loop_key(cls) -> str:
        for key, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, RLLoopConfig):
                return key
        raise InputError(f"{cls.__name__} is a tp.RLConfig, so it needs a tp.RLLoopConfig; fix its plugin")

    def _loop(self) -> RLLoopConfig:
        loop: RLLoopConfig = getattr(self, self._loop_key())
        return loop

    def _reward_models(self) -> dict[str, str]:
        """Their names by role. One that several tasks have is loaded once."""
        names = dict.fromkeys(one.model_name for task in self._tasks().values() for one in task.rewards if one.is_model)
        return {f"reward_model_{n}" if n > 1 else "reward_model": name for n, name in enumerate(names, 1)}

    def _rows_in_a_step(self) -> int | None:
        return self._loop().num_prompts_per_step

    def _is_corrected(self, loss: PolicyLossConfig, bfloat16: bool) -> bool:
        """Whether a run in that precision has the importance sampling correction."""
        chosen = loss.use_importance_sampling_correction
        return self._loop().max_age > 0 or (bfloat16 if chosen == "auto" else bool(chosen))

    def _check_sources(self, context: Context) -> Iterable[Finding]:
        key, loop = self._loop_key(), self._loop()
        yield from check_tasks(self.data, self.rewards, self.environment, context, needs_rewards=self.needs_rewards)
        if loop.val_num_generations_per_prompt > 1 and self.policy.generation.val_temperature == 0:
            message = "gives equal samples, since validation is greedy; set policy.generation.val_temperature"
            yield Finding(f"{key}.val_num_generations_per_prompt", message)
        if self.environment and not self.data and "max_num_steps" not in loop.model_fields_set:
            yield Finding(f"{key}.max_num_steps", "is not set, and without a data set the tasks never run out", True)
        if loop.use_dynamic_sampling and self._reward_models():
            cause = "judges each group as it ends, and a reward model scores only after the rollout"
            yield Finding(f"{key}.use_dynamic_sampling", f"{cause}; set it to false")
        elif loop.use_dynamic_sampling and not self._is_scored():
            yield Finding(f"{key}.use_dynamic_sampling", "would drop every group, as there is no reward; add one")

    def _check_curriculum(self, context: Context) -> Iterable[Finding]:
        key, curriculum = f"{self._loop_key()}.curriculum", self._loop().curriculum
        if curriculum and not self.data:
            yield Finding(key, "chooses among the rows of a data set, and there is none; give one")
        if curriculum is None or curriculum.name not in curriculum.built_in:
            return
        with suppress(InputError):  # a reward's own check says what is wrong
            tasks = self._tasks().values()
            parts = {part for task in tasks for part in by_part_name(task.rewards, context)}
            parts |= {"environment" for task in tasks if task.environment}
            logged = ["reward", *(f"reward/{part}" for part in parts)]
            metric = str(curriculum.options.get("metric", "reward"))
            if not parts:
                yield Finding(key, "retires prompts by their rewards, and there are none; add one to rewards")
            elif metric.startswith("reward/") and metric not in logged:
                yield Finding(f"{key}.options.metric", f"this run has no {metric}; {suggest(metric, logged)}")

    def _check_metric(self, context: Context) -> Iterable[Finding]:
        if self.needs_rewards:
            yield from self.checkpointing.check_metric(("val/loss",), "val/accuracy")
        elif not self._is_scored():
            yield from self.checkpointing.check_metric(("val/accuracy", "val/reward", "train/reward"), "val/loss")
        if self._is_scored() and self._loop().val_accuracy == "correct" and not self._judges_correctness():
            yield from self.checkpointing.check_metric(("val/accuracy",), "val/reward")

    def _check_task_metric(self, context: Context) -> Iterable[Finding]:
        """That an accuracy or pass@k which ranks checkpoints is one that validation logs."""
        name, tasks = self.checkpointing.metric_name or "", self._tasks()
        match = re.fullmatch(r"val/(?P<task>[^/]+/)?(accuracy|pass@\d+)", name)
        if match is None:
            return
        if match["task"] and "" in tasks:  # a column may name tasks that are not listed
            return
        prefixes = ["val/", *(f"val/{task}/" for task in tasks if task)]
        sizes = sizes_of_k(self._loop().val_num_generations_per_prompt)
        logged = [prefix + rate_name(k) for prefix in prefixes for k in sizes]
        if name not in logged:
            [nearest] = get_close_matches(name, logged, n=1, cutoff=0)
            yield from self.checkpointing.check_metric((name,), nearest)

    def _judges_correctness(self) -> bool:
        return any(
            pass_marks({str(n): reward for n, reward in enumerate(task.rewards)}, task.environment is not None, None)
            for task in self._tasks().values()
        )

    def _check_correction(self, context: Context) -> Iterable[Finding]:
        precision = self.policy.precision
        if self._is_corrected(
            self.loss_fn, precision == "bfloat16" or (precision == "auto" and context.device != "cpu")
        ):
            return
        for key in self.loss_fn.changed_weight_keys():
            fix = "set loss_fn.use_importance_sampling_correction to true"
            yield Finding(f"loss_fn.{key}", f"does nothing, since the correction is off here; {fix}", warning=True)

    def _check_loss_function(self, context: Context) -> Iterable[Finding]:
        """That it reads only what a batch has."""
        if self.loss_fn.function is None:
            return
        with suppress(InputError):  # the section's own check says what is wrong
            function = read_function(self.loss_fn.function, loss_config.FOLDER, context)
            known = (*_EXTRAS, *self.extras)
            for name, place in function.subscripts().items():
                if name not in known:
                    yield Finding("loss_fn.function", f"{place}: a batch has no {name}; {suggest(name, known)}")
                elif name == "reference" and not self.loss_fn.needs_reference:
                    message = "reads the reference's log-probs, and none is loaded; set loss_fn.load_reference to true"
                    yield Finding("loss_fn.function", f"{place}: {message}")

    def _check_async(self, context: Context) -> Iterable[Finding]:
        key, loop = self._loop_key(), self._loop()
        if loop.async_grpo.enabled and context.devices and not context.samplers:
            pool = "--profile train=h200:8 --profile rollout=h200:8"
            yield Finding(f"{key}.async_grpo.enabled", f"needs a rollout pool; give one, as in {pool}")
        if loop.max_age and self.loss_fn.use_importance_sampling_correction is False:
            cause = "async_grpo" if loop.async_grpo.enabled else "partial_rollouts"
            message = f"{key}.{cause} trains on samples of older weights, which need it; set it to true"
            yield Finding("loss_fn.use_importance_sampling_correction", message)

    def _check_batch(self, context: Context) -> Iterable[Finding]:
        prompts, samples = self._loop().num_prompts_per_step, self._loop().num_generations_per_prompt
        rollout = prompts * samples
        batch = self.policy.train_global_batch_size
        if batch is None or batch == rollout:
            return
        key = "policy.train_global_batch_size"
        size = f"{rollout} samples ({prompts} prompts × {samples})"
        if rollout % batch:
            yield Finding(key, f"a rollout of {size} is not divisible by {batch}; choose a divisor, or null")
        else:
            yield Finding(key, f"a rollout of {size} makes {rollout // batch} updates, so training is off-policy", True)
