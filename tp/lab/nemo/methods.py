"""The sections that only some methods have: a teacher, a critic, and PPO's own names."""

import re

from tp.lab.nemo.draft import Draft

_OF_TRAINING = re.compile(r"optimizer|scheduler|max_grad_norm|lora_cfg\.enabled|peft\.enabled|global_batch_size")
_SHARED = "tp runs this model with the policy's layout, precision and tokenizer"


def translate_method(draft: Draft, method: str) -> None:
    """After the policy's keys have been translated."""
    if draft.left.get("grpo.adv_estimator.name", "grpo") not in ("grpo", "gdpo"):
        draft.drop("grpo.adv_estimator.name", "tp has grpo and gdpo, or a function of your own", changes_result=True)
    if method == "distillation":
        _teacher(draft)
    if method == "ppo":
        draft.rename("ppo.async_ppo", "ppo.async_grpo")
        _critic(draft)
    if method in ("grpo", "ppo"):
        _reward_model(draft)


def _teacher(draft: Draft) -> None:
    """NeMo-RL's teacher is a copy of the policy's whole section. Its environment scores the validation."""
    for key in draft.under("teacher"):
        if key != "teacher.model_name" and not key.startswith("teacher.hf_config_overrides."):
            draft.drop(key, _SHARED)
    if draft.under("env.math"):
        draft.left["rewards"] = [{"name": "math"}]


def _reward_model(draft: Draft) -> None:
    """In NeMo-RL it is an environment."""
    if not (draft.left.get("env.reward_model.model_name") and draft.left.get("env.reward_model.enabled", True)):
        return
    name = draft.take("env.reward_model.model_name", "rewards")
    draft.left["rewards"] = [{"name": "reward_model", "options": {"model_name": name}}]
    draft.drop("env.reward_model", "tp runs this model on the trainer's devices, with the policy's layout")
    for key in draft.under("data"):
        if key.endswith(".env_name") and draft.left[key] == "reward_model":
            draft.take(key, "rewards")


def _critic(draft: Draft) -> None:
    """tp's critic has a learning rate of its own, and otherwise the policy's settings."""
    left = draft.left
    rate, megatron_rate = "value.optimizer.kwargs.lr", "value.megatron_cfg.optimizer.lr"
    if left.get("value.megatron_cfg.enabled"):
        for prefix in ("dtensor_cfg", "automodel_cfg", "optimizer", "scheduler"):
            draft.drop(f"value.{prefix}", "for the PyTorch backend, which this config does not use")
        draft.rename(megatron_rate, rate)
    else:
        draft.drop("value.megatron_cfg", "for the Megatron backend, which this config does not use")
    if left.get("value.model_name") == left.get("policy.model_name"):
        draft.drop("value.model_name", "repeats another key")
    for key in draft.under("value"):
        if key in (rate, "value.model_name") or key.startswith("value.hf_config_overrides."):
            continue
        if not _OF_TRAINING.search(key):
            draft.drop(key, _SHARED)
        elif left[key] is None or left[key] is False:
            draft.drop(key, "not in use")
        elif left[key] == draft.given.get(key.replace("value", "policy", 1)) and not key.endswith(".enabled"):
            draft.drop(key, "repeats another key")
        else:
            draft.drop(key, "tp's critic has the policy's setting here, and no adapter", changes_result=True)
