"""Whether losing a key changes what is trained. A key that is in use and not known here is taken to matter."""

import re
from collections.abc import Mapping
from typing import Any

# Patterns of whole keys. A pattern also covers all keys below it.
_HARMLESS = {
    "tp writes metrics and checkpoints to the run directory": r"""
        logger | telemetry | grpo\.log_\w+ | checkpointing\.(checkpoint_dir | checkpoint_must_save_by
        | model_save_format | save_consolidated | save_optimizer | ft_\w+ | is_async)""",
    "tp batches by token budget, with the same gradient": r"""
        policy\.(dynamic_batching | sequence_packing | \w+_batch_size | make_sequence_length_divisible_by)
        | \w+\.(val_\w*batch_size | batch_multiplier)""",
    "about speed, memory or NeMo-RL's own machinery": r"""
        data_plane | data\.(num_workers | use_multiple_dataloader | num_prompts_per_dataloader)
        | ppo\.skip_reference_policy_logprobs_calculation | loss_fn\.(metrics_level | enable_torch_compile)
        | env\.\w+\.num_workers | loss_fn\.force_on_policy_ratio
        | policy\.(dtensor_cfg | automodel_cfg | offload_\w+ | refit_\w+ | tokenizer\.use_fastokens
            | optimizer\.kwargs\.(foreach | fused))
        | policy\.generation\.(backend | port_\w+ | refit_\w+ | real_quant_export\w+ | colocated
            | mcore_generation_config | sglang_cfg | use_async_rollouts
            | vllm_cfg\.(async_engine | \w*parallel\w* | use_\w+ | \w*metrics\w* | \w*refit\w* | num_\w+_in_bf16
                | enable_prefix_caching | skip_tokenizer_init | expose_http_server | env_vars))
        | policy\.megatron_cfg\.(enabled | checkpoint | converter_type | distributed_data_parallel_config
            | \w*fus(ed|ion)\w* | force_reconvert\w+ | empty_unused\w+ | cuda_graph\w+ | \w*offload\w* | recompute\w+
            | \w*parallel_size | defer_fp32_logits | attention_backend | use_gloo\w+
            | moe_(router_dtype | per_layer_logging | enable_deepep | token_dispatcher_type | shared_expert_overlap
                | grouped_gemm | flex\w+ | hybridep\w+)
            | optimizer\.(bf16 | params_dtype | sgd_momentum | use_\w+ | \w*offload\w* | overlap\w+))
        | policy\.lora_cfg\.(use_triton | a2a_experimental | lora_dtype | dropout_position)""",
}
# What tp does without a key for it.
_SAME: dict[str, tuple[Any, ...]] = {
    r"\w+\.max_rollout_turns": (1,),
    r"grpo\.val_start_at": (-1, 0),
    r"policy\.reward_model_cfg\.enabled": (True,),
    r"policy\.reward_model_cfg\.reward_model_type": ("bradley_terry",),
    r"grpo\.adv_estimator\.minus_baseline | data\.add_[be]os | env\.math\.enabled": (True,),
    r"data\.add_generation_prompt": (True,),
    r"loss_fn\.kl_input_clamp_value": (20,),
    r"dpo\.preference_loss": ("dpo",),
    r"policy\.optimizer\.name": ("torch.optim.AdamW",),
    r"policy\.megatron_cfg\.optimizer\.optimizer": ("adam",),
    r"policy\.megatron_cfg\.scheduler\.weight_decay_incr_style": ("constant",),
    r"policy\.megatron_cfg\.moe_router_load_balancing_type": ("none",),
    r"policy\.lora_cfg\.lora_B_init_method": ("zero",),
    r"policy\.generation\.vllm_cfg\.kv_cache_dtype": ("auto",),
    r"policy\.generation\.vllm_cfg\.logprobs_mode": ("processed_logprobs",),
    r"data\.[\w.]+\.processor": ("math_hf_data_processor", "sft_processor", None),
    r"data\.[\w.]+\.env_name": ("math", None),
    r"env\.math\.math_verify_impl": ("hf_math_verify",),
}
_FIXES = {
    r"env | data\.[\w.]+\.env_name": "tp has no such environment; set rewards, which is now the math reward",
    r"data\.max_input_seq_length": "tp limits only prompt and response together",
    r"data\.add_\w+": "tp takes these tokens from the chat template",
    r"policy\.scheduler": "tp has a warm-up and then a linear or cosine decay; set policy.megatron_cfg.scheduler",
    r"policy\.megatron_cfg\.moe_(router_load_balancing_type | aux_loss_coeff)": "SFT has sft.load_balancing_loss",
    r"policy\.optimizer\.name | policy\.megatron_cfg\.optimizer\.optimizer": "tp trains with AdamW",
}
_EXPERTS = re.compile(r"A\d+B|moe|mixtral|deepseek-[vr]\d(?!-distill)|moonlight|gpt.oss|glm", re.IGNORECASE)


def _covers(pattern: str, key: str) -> bool:
    return bool(re.match(rf"(?:{pattern})(\.|$)", key, re.VERBOSE))


def _switched_off(key: str, given: Mapping[str, Any]) -> bool:
    """Whether a section above the key says ``enabled: false``."""
    parts = key.split(".")
    return any(given.get(".".join([*parts[:end], "enabled"])) is False for end in range(1, len(parts)))


def verdict(key: str, value: Any, given: Mapping[str, Any]) -> tuple[str, bool]:
    """Why a key that tp lacks is dropped, and whether that changes the result. ``given`` is the whole config."""
    for reason, pattern in _HARMLESS.items():
        if _covers(pattern, key):
            return reason, False
    same = next((values for pattern, values in _SAME.items() if _covers(pattern, key)), None)
    if same and value in same:
        return "tp does the same without a key", False
    if _switched_off(key, given) or _idle(key, given) or (not same and _is_off(key, value)):
        return "not in use", False
    return next((fix for pattern, fix in _FIXES.items() if _covers(pattern, key)), "tp has no such setting"), True


def _is_off(key: str, value: Any) -> bool:
    # A bound of 0 is a bound.
    return not value and not (type(value) in (int, float) and re.search("clip|coef|advantage|threshold", key))


def _idle(key: str, given: Mapping[str, Any]) -> bool:
    """The key is set, but what it adjusts is absent."""
    if "moe_" in key:
        name = str(given.get("policy.model_name"))
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)  # a folder's name says nothing of its model
        return bool(is_hub_id) and not _EXPERTS.search(name)
    if key.startswith("policy.megatron_cfg.mtp_"):
        return not given.get("policy.megatron_cfg.mtp_num_layers")
    if key.startswith(("loss_fn.kl_", "loss_fn.use_on_policy_kl")):
        return not given.get("loss_fn.reference_policy_kl_penalty")
    if key.startswith("loss_fn.truncated_"):
        return not given.get("loss_fn.use_importance_sampling_correction")
    return key == "data.custom_dataloader" and not given.get("data.use_multiple_dataloader")
