"""GRPO's settings, under NeMo-RL's key names."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from tp.config.changes import changed_in
from tp.config.schema import Context, Finding, NotKnownYet, Section, setting, unused_while_off
from tp.data.config import PromptData
from tp.envs.config import EnvironmentConfig, check_single_player
from tp.loop.config import CheckpointingConfig, LoopConfig, SampledPolicyConfig
from tp.loop.method import MethodConfig, Requirements
from tp.methods.grpo.signal import SIGNAL_CHECKS
from tp.rewards.config import RewardConfig, ScoringConfig

_new_in_1_1 = partial(changed_in, "tp/grpo", "1.1")
_USUAL_BOUNDS: dict[str | None, tuple[float, float]] = {"icepop": (0.5, 5), "seq-mask-tis": (0.999, 1.002)}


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


class GRPOLoopConfig(LoopConfig):
    num_prompts_per_step: int = setting(32, "Prompts in one rollout.", ge=1, often=True)
    num_generations_per_prompt: int = setting(
        16, "Samples for each prompt: the size of a group.", ge=2, often=True, also=["grpo.num_generations"]
    )
    normalize_rewards: bool = setting(True, "Divide advantages by the standard deviation of the whole group.")
    use_leave_one_out_baseline: bool = setting(True, "Compare a sample with the mean of the others in its group.")
    use_dynamic_sampling: bool = setting(False, "Drop groups whose rewards are all equal, and sample more.")
    dynamic_sampling_max_gen_batches: int = setting(
        10, "Most groups that are sampled for one step, in batches of num_prompts_per_step.", ge=1
    )
    overlong_filtering: bool = setting(False, "Leave truncated responses out of the loss.")
    samples_to_log: int = setting(8, "Completions to keep from each step and each validation.", ge=0)
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    async_grpo: AsyncConfig = AsyncConfig()
    partial_rollouts: PartialRolloutsConfig = PartialRolloutsConfig()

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
        if self.async_grpo.enabled and self.max_age < (ahead := self.async_grpo.max_trajectory_age_steps):
            message = f"is below async_grpo.max_trajectory_age_steps ({ahead}), which the pool works ahead; raise it"
            yield Finding("partial_rollouts.max_trajectory_age_steps", message)

    def miniature(self) -> dict[str, Any]:
        """A random model never ends its response, so a filter on length would leave nothing to train."""
        sizes = {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "dynamic_sampling_max_gen_batches": 2}
        return super().miniature() | sizes | {"overlong_filtering": False, "samples_to_log": 8}


class LossConfig(Section):
    reference_policy_kl_penalty: float = setting(
        0.0, "Weight of the KL to the initial model. At 0 none is loaded.", ge=0, often=True, also=["grpo.kl_coef"]
    )
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = setting("k3", "The estimator of the KL penalty.")
    kl_score_gradient: bool = _new_in_1_1(
        setting(
            True,
            "The KL's gradient also goes through the probability of sampling the token. k1 and k3 then give the "
            "gradient of KL(policy ‖ reference).",
        ),
        before=False,
    )
    ratio_clip_min: float = setting(0.2, "The ratio is clipped below at 1 minus this.", ge=0, le=1)
    ratio_clip_max: float = setting(0.2, "The ratio is clipped above at 1 plus this.", ge=0)
    ratio_clip_c: float | None = setting(None, "Dual clip: bounds the ratio where the advantage is negative.", gt=1)
    token_level_loss: bool = setting(True, "Average over all tokens; false averages each sequence first.")
    sequence_level_importance_ratios: bool = setting(False, "GSPO: one ratio for a whole sequence.")
    use_cispo: bool = setting(False, "CISPO: the clipped ratio is a constant weight on the log-prob.")
    use_importance_sampling_correction: bool | Literal["auto"] | None = _new_in_1_1(
        setting(
            "auto",
            "Weigh tokens by the trainer's probability over the sampler's. auto does so in bfloat16, and null does "
            "not. async_grpo and partial_rollouts turn either on.",
        ),
        before=None,
    )
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = setting(
        "tis",
        "A weight out of bounds is clamped (tis) or made 0 (icepop). seq-mask-tis drops a sequence whose geometric "
        "mean weight is out of bounds. null applies no bounds.",
    )
    truncated_importance_sampling_ratio: float | None = setting(
        2.0, "The upper bound of an importance weight; null is none.", gt=0
    )
    truncated_importance_sampling_ratio_min: float | None = setting(
        None, "The lower bound of an importance weight; null is none.", ge=0
    )
    sequence_level_importance_weights: bool | Literal["auto"] = _new_in_1_1(
        setting(
            "auto",
            "A sequence has one weight, the product of its tokens' weights. auto follows "
            "sequence_level_importance_ratios.",
        ),
        before=False,
    )

    @property
    def one_weight_a_sequence(self) -> bool:
        chosen = self.sequence_level_importance_weights
        return self.sequence_level_importance_ratios if chosen == "auto" else chosen

    def changed_weight_keys(self) -> list[str]:
        """The keys that shape the correction's weights, where they ask for more than the defaults do."""
        usual_bound = LossConfig().truncated_importance_sampling_ratio
        changed = {
            "truncated_importance_sampling_type": self.truncated_importance_sampling_type in _USUAL_BOUNDS,
            "truncated_importance_sampling_ratio": self.truncated_importance_sampling_ratio not in (None, usual_bound),
            "truncated_importance_sampling_ratio_min": bool(self.truncated_importance_sampling_ratio_min),
            "sequence_level_importance_weights": self.sequence_level_importance_weights is True,
        }
        return [key for key, is_changed in changed.items() if is_changed]

    def check(self, context: Context) -> Iterable[Finding]:
        if self.use_cispo and self.ratio_clip_c is not None:
            yield Finding("ratio_clip_c", "has no meaning with use_cispo; set it to null")
        if self.reference_policy_kl_penalty >= 1:
            message = "outweighs the rewards, so the model will hardly move; 0 to 0.04 is usual"
            yield Finding("reference_policy_kl_penalty", message, warning=True)
        if self.ratio_clip_max >= 1 and self.ratio_clip_min >= 0.5 and not self.use_cispo:
            message = "is a distance from 1, so these bounds hardly clip; for a range of 0.8 to 1.2, give 0.2 and 0.2"
            yield Finding("ratio_clip_max", message, warning=True)
        yield from self._check_bounds()
        if self.reference_policy_kl_penalty and self.reference_policy_kl_type == "k1" and not self.kl_score_gradient:
            message = "is false, so k1 has no gradient on average and the KL term does nothing; set it to true"
            yield Finding("kl_score_gradient", message, warning=True)

    def _check_bounds(self) -> Iterable[Finding]:
        key, kind = "truncated_importance_sampling", self.truncated_importance_sampling_type
        low, high = self.truncated_importance_sampling_ratio_min, self.truncated_importance_sampling_ratio
        high_is_set = f"{key}_ratio" in self.model_fields_set and high is not None
        if kind in _USUAL_BOUNDS and (low is None or not high_is_set):
            usual = "{key}_ratio_min: {0} and {key}_ratio: {1}".format(*_USUAL_BOUNDS[kind], key=key)
            yield Finding(f"{key}_type", f"{kind} needs both of its bounds; the usual ones are {usual}")
        elif kind is None and (low is not None or high_is_set):
            yield Finding(f"{key}_type", "is null, so the bounds do nothing; set it to tis", warning=True)
        elif low is not None and high is not None and low > high:
            yield Finding(f"{key}_ratio_min", f"is above the upper bound {high:g}; lower it")
        elif kind in _USUAL_BOUNDS and low is not None and high is not None and not low < 1 < high:
            harm = f"bounds of {low:g} to {high:g} drop the tokens on which sampler and trainer agree"
            yield Finding(f"{key}_type", f"{harm}; put one bound below 1 and the other above")
        elif kind == "tis" and high is not None and high < 1:
            yield Finding(f"{key}_ratio", "is below 1, so nearly every weight is clamped to it; raise it", warning=True)
        elif kind == "tis" and low is not None and low > 1:
            message = "is above 1, so nearly every weight is clamped to it; lower it"
            yield Finding(f"{key}_ratio_min", message, warning=True)
        if kind == "seq-mask-tis" and self.one_weight_a_sequence:
            message = "seq-mask-tis would leave a sequence's one weight unbounded; choose tis or icepop"
            yield Finding(f"{key}_type", f"{message}, or set sequence_level_importance_weights to false")


class GRPOPolicyConfig(SampledPolicyConfig):
    train_global_batch_size: int | None = setting(
        None, "Samples in one optimizer update; null is the whole rollout.", ge=1
    )

    def miniature(self) -> dict[str, Any]:
        return super().miniature() | {"train_global_batch_size": self.train_global_batch_size and 2}


class GRPOConfig(MethodConfig):
    grpo: GRPOLoopConfig = GRPOLoopConfig()
    loss_fn: LossConfig = LossConfig()
    policy: GRPOPolicyConfig
    data: PromptData | None = setting(None, "The prompts. Only a run with an environment can do without.")
    environment: EnvironmentConfig | None = setting(None, "Makes each sample an episode of several turns.")
    rewards: list[RewardConfig] = setting(
        [RewardConfig(name="math")], "The rewards, which add up by weight.", often=True
    )
    scoring: ScoringConfig = ScoringConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        for check in (self._check_sources, self._check_batch, self._check_async, self._check_correction):
            with suppress(NotKnownYet):
                yield from check(context)
        with suppress(NotKnownYet):
            yield from self.checkpointing.check_metric(("val/loss",), "val/accuracy")
        for signal_check in SIGNAL_CHECKS:
            with suppress(NotKnownYet):
                yield from signal_check(self)

    def _rows_in_a_step(self) -> int | None:
        return self.grpo.num_prompts_per_step

    def requirements(self) -> Requirements:
        samples = self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt
        reference = self.loss_fn.reference_policy_kl_penalty > 0
        return Requirements(loop=self.grpo, samples=samples, reference=reference)

    def _check_sources(self, context: Context) -> Iterable[Finding]:
        yield from check_single_player(self.environment, self.rewards, context, has_data=self.data is not None)
        if self.environment and not self.data and "max_num_steps" not in self.grpo.model_fields_set:
            yield Finding("grpo.max_num_steps", "is not set, and without a data set the tasks never run out", True)

    def loss(self, bfloat16: bool = False) -> LossConfig:
        """With the importance sampling correction resolved, for a run in that precision."""
        chosen = self.loss_fn.use_importance_sampling_correction
        corrected = self.grpo.max_age > 0 or (bfloat16 if chosen == "auto" else bool(chosen))
        return self.loss_fn.model_copy(update={"use_importance_sampling_correction": corrected})

    def _check_correction(self, context: Context) -> Iterable[Finding]:
        precision = self.policy.precision
        bfloat16 = precision == "bfloat16" or (precision == "auto" and context.device != "cpu")
        if self.loss(bfloat16).use_importance_sampling_correction:
            return
        for key in self.loss_fn.changed_weight_keys():
            fix = "set loss_fn.use_importance_sampling_correction to true"
            yield Finding(f"loss_fn.{key}", f"does nothing, since the correction is off here; {fix}", warning=True)

    def _check_async(self, context: Context) -> Iterable[Finding]:
        if self.grpo.async_grpo.enabled and context.devices and not context.samplers:
            pool = "--profile train=h200:8 --profile rollout=h200:8"
            yield Finding("grpo.async_grpo.enabled", f"needs a rollout pool; give one, as in {pool}")
        if self.grpo.max_age and self.loss_fn.use_importance_sampling_correction is False:
            cause = "async_grpo" if self.grpo.async_grpo.enabled else "partial_rollouts"
            message = f"grpo.{cause} trains on samples of older weights, which need it; set it to true"
            yield Finding("loss_fn.use_importance_sampling_correction", message)

    def _check_batch(self, context: Context) -> Iterable[Finding]:
        prompts, samples = self.grpo.num_prompts_per_step, self.grpo.num_generations_per_prompt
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
