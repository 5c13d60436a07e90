"""The settings of the policy's loss, under NeMo-RL's key names."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tp.config.changes import changed_in
from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.extend.options import check_options
from tp.rl.code import read_function

if TYPE_CHECKING:
    from torch import Tensor

FOLDER = "common/losses"
_new_in_1_1 = partial(changed_in, "tp/grpo", "1.1")
_USUAL_BOUNDS: dict[str | None, tuple[float, float]] = {"icepop": (0.5, 5), "seq-mask-tis": (0.999, 1.002)}
_CLIPPING = ("ratio_clip_min", "ratio_clip_max", "ratio_clip_c", "use_cispo")
_GATES = ("sapo_tau_pos", "sapo_tau_neg")


class PolicyLossConfig(Section):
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
    use_sapo: bool = setting(False, "SAPO: a sigmoid of the ratio in place of clipping, averaged by sequence.")
    sapo_tau_pos: float = setting(1.0, "How steep SAPO's sigmoid is where the advantage is positive.", gt=0)
    sapo_tau_neg: float = setting(1.05, "How steep SAPO's sigmoid is elsewhere.", gt=0)
    entropy_coef: float = setting(0.0, "An entropy bonus: each token's loss is lower by this times its entropy.")
    function: str | None = setting(
        None,
        "Your own policy loss in place of the clipped one: common/losses/FILE.py:FUNCTION, or package.module:FUNCTION.",
        min_length=1,
    )
    options: dict[str, Any] = setting({}, "Keyword arguments of that function.")
    load_reference: bool = setting(False, "Load the initial model with no KL penalty too, for your own code to read.")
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

    def kl(self, logprobs: "Tensor", reference: "Tensor") -> "Tensor":
        """Each sampled token's estimate of KL(policy ‖ reference)."""
        # In float64, because k3's gradient is the small difference of two terms as large as exp(d).
        unclamped = (reference - logprobs).double()
        d = unclamped.clamp(-20, 20)
        estimate = {"k1": -d, "k2": d**2 / 2, "k3": d.exp() - 1 - d}[self.reference_policy_kl_type]
        if self.kl_score_gradient:
            # The tokens are drawn from the policy, so the expectation depends on it through their probability too.
            # This factor is 1, and has that gradient. A clamped token has none, or k3's would be exp(20).
            estimate = estimate * (d.detach() - d).exp()
        return estimate.float()

    @property
    def needs_reference(self) -> bool:
        return self.reference_policy_kl_penalty > 0 or self.load_reference

    @property
    def per_token(self) -> bool:
        return self.token_level_loss and not self.use_sapo

    @property
    def needs_advantage(self) -> bool:
        """Whether the loss is 0 wherever the advantage is."""
        return not (self.reference_policy_kl_penalty or self.entropy_coef or self.function)

    @property
    def one_weight_a_sequence(self) -> bool:
        chosen = self.sequence_level_importance_weights
        return self.sequence_level_importance_ratios if chosen == "auto" else chosen

    def _changed_keys(self) -> list[str]:
        """Those of this class that shape the loss, where they differ from its defaults."""
        fields = PolicyLossConfig.model_fields
        return [key for key in fields if key != "load_reference" and getattr(self, key) != fields[key].default]

    def changed_weight_keys(self) -> list[str]:
        """The keys that shape the correction's weights, where they ask for more than the defaults do."""
        usual_bound = PolicyLossConfig().truncated_importance_sampling_ratio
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
        if abs(self.entropy_coef) > 0.1:
            yield Finding("entropy_coef", "is likely to outweigh the rewards; 0 to 0.01 is usual", warning=True)
        yield from self._check_function(context)
        yield from self._check_unused()
        yield from self._check_bounds()
        if self.reference_policy_kl_penalty and self.reference_policy_kl_type == "k1" and not self.kl_score_gradient:
            message = "is false, so k1 has no gradient on average and the KL term does nothing; set it to true"
            yield Finding("kl_score_gradient", message, warning=True)

    def _check_unused(self) -> Iterable[Finding]:
        """Each form of the loss leaves the other forms' keys unread."""
        unread: tuple[str, ...] = () if self.function else ("options",)
        yield from self._does_nothing(unread, "function is null")
        if self.function:
            unread = (*_CLIPPING, "use_sapo", *_GATES, "sequence_level_importance_ratios")
            yield from self._does_nothing(unread, "function takes the place of tp's loss")
        elif self.use_sapo:
            yield from self._does_nothing(_CLIPPING, "use_sapo takes the place of clipping")
            if self.token_level_loss and "token_level_loss" in self.model_fields_set:
                yield Finding("token_level_loss", "does nothing, since SAPO averages by sequence; remove it", True)
        else:
            yield from self._does_nothing(_GATES, "use_sapo is false")

    def _does_nothing(self, keys: Iterable[str], cause: str) -> Iterable[Finding]:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                yield Finding(key, f"does nothing, since {cause}; remove it", warning=True)

    def _check_function(self, context: Context) -> Iterable[Finding]:
        if self.function is None:
            return
        try:
            function = read_function(self.function, FOLDER, context)
        except InputError as error:
            yield Finding("function", str(error))
            return
        yield from check_options(function.options, self.options, context)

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
