"""PPO's settings, under NeMo-RL's key names."""

from collections.abc import Iterable
from typing import Any, Literal

import tp


class GAEConfig(tp.Section):
    name: Literal["gae"] = tp.setting("gae", "The estimator. PPO has only this one.")
    gae_lambda: float = tp.setting(0.95, "λ: at 1 an advantage is the return less the value.", ge=0, le=1, often=True)
    gae_gamma: float = tp.setting(1.0, "γ: the discount for each trained token.", gt=0, le=1)
    normalize_advantages: bool = tp.setting(True, "Whiten the advantages over the whole rollout.")


class PPOLoopConfig(tp.RLLoopConfig):
    ppo_epochs: int = tp.setting(1, "The policy's passes over each rollout.", ge=1, often=True)
    critic_ppo_epochs: int | None = tp.setting(None, "The critic's passes over each rollout; null is ppo_epochs.", ge=1)
    policy_training_start_step: int = tp.setting(0, "Steps at the start that train only the critic.", ge=0, often=True)
    adv_estimator: GAEConfig = GAEConfig()

    def check(self, context: tp.Context) -> Iterable[tp.Finding]:
        yield from super().check(context)
        if self.policy_training_start_step >= self.max_num_steps:
            message = f"is not below max_num_steps ({self.max_num_steps}), so the policy is never trained; lower it"
            yield tp.Finding("policy_training_start_step", message, warning=True)

    def miniature(self) -> dict[str, Any]:
        return super().miniature() | {"policy_training_start_step": 0}


class PPOLossConfig(tp.PolicyLossConfig):
    use_kl_in_reward: bool = tp.setting(False, "The KL penalty lowers each token's reward, and is not in the loss.")

    def check(self, context: tp.Context) -> Iterable[tp.Finding]:
        yield from super().check(context)
        if self.use_kl_in_reward and not self.reference_policy_kl_penalty:
            yield tp.Finding(
                "use_kl_in_reward", "does nothing while reference_policy_kl_penalty is 0; raise that", True
            )


class CriticAdamConfig(tp.Section):
    lr: float = tp.setting(
        1e-5,
        "The critic's peak learning rate. Its schedule and Adam's other settings are the policy's.",
        gt=0,
        le=1,
        often=True,
        also=["value.megatron_cfg.optimizer.lr"],
    )


class CriticOptimizerConfig(tp.Section):
    kwargs: CriticAdamConfig = CriticAdamConfig()


class CriticConfig(tp.NamesModel):
    model_name: str | None = tp.setting(  # type: ignore[assignment]
        None, "The model that the critic starts from; null is the policy's.", min_length=1
    )
    optimizer: CriticOptimizerConfig = CriticOptimizerConfig()

    def check(self, context: tp.Context) -> Iterable[tp.Finding]:
        if self.model_revision and not self.model_name:
            yield tp.Finding("model_revision", "needs model_name; set that, or remove this")


class ValueLossConfig(tp.Section):
    scale: float = tp.setting(1.0, "The factor on the critic's loss.", gt=0)
    cliprange: float | None = tp.setting(0.2, "How far a value may move in one step; null is any distance.", gt=0)


class PPOConfig(tp.RLConfig):
    extras = ("value", "return")

    ppo: PPOLoopConfig = PPOLoopConfig()
    loss_fn: PPOLossConfig = PPOLossConfig()
    value: CriticConfig = CriticConfig()
    value_loss_fn: ValueLossConfig = ValueLossConfig()

    def _epochs_in_a_step(self) -> int:
        return self.ppo.ppo_epochs

    def models(self) -> dict[str, tp.ModelSpec]:
        name = self.value.model_name or self.policy.model_name
        return {"critic": tp.ModelSpec(name, head="scalar", learning_rate=self.value.optimizer.kwargs.lr)}
