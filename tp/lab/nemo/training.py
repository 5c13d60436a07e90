"""The backend, the optimizer and the loop. NeMo-RL has two trainers, each with keys of its own, and tp has one."""

import re
from typing import Any

from tp.lab.nemo.draft import Draft, is_number
from tp.lab.nemo.methods import translate_method

_MEGATRON = "policy.megatron_cfg"
_ADAM = "policy.optimizer.kwargs"
_SCHEDULE = "policy.megatron_cfg.scheduler"
_FUSED = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def translate_training(draft: Draft, method: str) -> None:
    if draft.left.get(f"{_MEGATRON}.enabled"):
        _from_megatron(draft)
    else:
        _from_torch(draft)
    if draft.left.get(f"{_SCHEDULE}.lr_decay_style") == "constant":
        for key in (f"{_MEGATRON}.optimizer.min_lr", f"{_SCHEDULE}.lr_decay_iters"):
            draft.drop(key, "the learning rate does not decay")
    _lora(draft)
    _loop(draft, method)
    _policy(draft)
    translate_method(draft, method)


def _from_megatron(draft: Draft) -> None:
    for prefix in ("dtensor_cfg", "automodel_cfg", "optimizer", "scheduler"):
        draft.drop(f"policy.{prefix}", "for the PyTorch backend, which this config does not use")
    optimizer = f"{_MEGATRON}.optimizer"
    if draft.under(f"{optimizer}.adam_beta1") or draft.under(f"{optimizer}.adam_beta2"):
        betas = [draft.take(f"{optimizer}.adam_beta{n}", f"{_ADAM}.betas", b) for n, b in ((1, 0.9), (2, 0.999))]
        draft.left[f"{_ADAM}.betas"] = betas
    draft.rename(f"{optimizer}.clip_grad", "policy.max_grad_norm")
    draft.rename(f"{_MEGATRON}.peft", "policy.lora_cfg")
    for key in (f"{_SCHEDULE}.start_weight_decay", f"{_SCHEDULE}.end_weight_decay"):
        if draft.left.get(key) == draft.left.get(f"{optimizer}.weight_decay"):
            draft.drop(key, "repeats another key")


def _from_torch(draft: Draft) -> None:
    draft.drop(_MEGATRON, "for the Megatron backend, which this config does not use")
    for backend in ("policy.dtensor_cfg", "policy.automodel_cfg"):
        if draft.left.get(f"{backend}.enabled") is False:
            continue
        for old, new in (("tensor", "tensor_model"), ("expert", "expert_model")):
            draft.rename(f"{backend}.{old}_parallel_size", f"{_MEGATRON}.{new}_parallel_size")
        for name in ("activation_checkpointing", "sequence_parallel", "env_vars"):
            draft.rename(f"{backend}.{name}", f"{_MEGATRON}.{name}")
        draft.rename(f"{backend}.lora_cfg", "policy.lora_cfg")
    phases = draft.left.get("policy.scheduler")
    peak = draft.left.get(f"{_ADAM}.lr")
    if only := draft.left.get("policy.scheduler.name"):
        arguments = {key.rpartition(".")[2]: draft.left[key] for key in draft.under("policy.scheduler.kwargs")}
        phases = [{"name": only, "kwargs": arguments}]
    try:
        schedule = _schedule(phases, peak) if phases else None
    except (AttributeError, IndexError, KeyError, TypeError):
        schedule = None  # not the shape that torch's schedulers take, so it is reported as dropped
    if schedule is not None:
        for key in draft.under("policy.scheduler"):
            draft.take(key, _SCHEDULE)
        draft.left |= {f"{_SCHEDULE}.{name}": value for name, value in schedule.items()}


def _schedule(entries: list[dict[str, Any]], peak: Any) -> dict[str, Any] | None:
    """A chain of torch's schedulers as a warm-up and a decay, or None where it is something else."""
    phases = [(entry["name"].rpartition(".")[2], entry.get("kwargs") or {}) for entry in entries if "name" in entry]
    milestones = [step for entry in entries for step in entry.get("milestones", ())]
    schedule: dict[str, Any] = {}
    kind, given = phases[0]
    if kind == "LinearLR" and given.get("end_factor", 1) == 1:
        steps = given.get("total_iters", 5)
        if milestones not in ([], [steps]):
            return None
        schedule = {"lr_warmup_iters": steps, "lr_warmup_init": _round(peak * given.get("start_factor", 1 / 3))}
        phases = phases[1:]
    if len(phases) != 1:
        return None if phases else schedule
    kind, given = phases[0]
    if kind == "ConstantLR" and given.get("factor") == 1:
        return schedule
    if kind == "CosineAnnealingLR":
        style = "cosine"
        steps = given["T_max"]
        floor = given.get("eta_min", 0.0)
    elif kind == "LinearLR" and given.get("start_factor") == 1:
        style = "linear"
        steps = given.get("total_iters", 5)
        floor = _round(peak * given.get("end_factor", 1))
    else:
        return None
    end = schedule.get("lr_warmup_iters", 0) + steps
    return schedule | {"lr_decay_style": style, "lr_decay_iters": end, "min_lr": floor}


def _round(rate: float) -> float:
    return float(f"{rate:.12g}")


def _lora(draft: Draft) -> None:
    key = "policy.lora_cfg.target_modules"
    if not draft.left.get("policy.lora_cfg.enabled"):
        draft.drop("policy.lora_cfg", "not in use")
    elif draft.take("policy.lora_cfg.match_all_linear", key):
        draft.left[key] = []
    elif isinstance(names := draft.left.get(key), list):
        short = [re.sub(r".*[.*](?=\w)|\*", "", str(name)) for name in names]
        draft.left[key] = [module for name in short for module in _FUSED.get(name, [name])]


def _loop(draft: Draft, method: str) -> None:
    left = draft.left
    most = f"{method}.max_val_samples"
    batches, size = (f"{method}.val_{name}" for name in ("batches", "global_batch_size"))
    if is_number(left.get(batches)) and is_number(left.get(size)):
        left[most] = draft.take(batches, most) * draft.take(size, most)
    # NeMo-RL turns these off with 0 or -1.
    offs = {most: None, "policy.max_grad_norm": None, "policy.generation.top_k": None, f"{method}.val_period": 0}
    left |= {key: off for key, off in offs.items() if is_number(left.get(key)) and left[key] <= 0}
    if left.get(f"{method}.max_num_steps") == -1:
        draft.drop(f"{method}.max_num_steps", "not in use")
    left.setdefault(f"{method}.val_at_end", False)
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        draft.rename(f"grpo.adv_estimator.{name}", f"grpo.{name}")

    metric = "checkpointing.metric_name"
    if isinstance(ranked_by := left.get(metric), str):
        if re.fullmatch(r"val[:_].*loss", ranked_by):
            left[metric] = "val/loss"
        elif ranked_by in ("val:accuracy", "val_reward"):
            left[metric] = "val/accuracy"
        elif ranked_by not in ("train:loss", "train:reward"):
            for key in (metric, "checkpointing.higher_is_better"):
                draft.drop(key, "tp does not log this metric, so other checkpoints will be kept", changes_result=True)


def _policy(draft: Draft) -> None:
    left, generation = draft.left, "policy.generation"
    # As null, these two follow a later change of the model or of the length.
    if left.get("policy.tokenizer.name") == left.get("policy.model_name"):
        left["policy.tokenizer.name"] = None
    total = left.get("policy.max_total_sequence_length")
    if left.get(f"{generation}.max_new_tokens", ...) == total:
        left[f"{generation}.max_new_tokens"] = None
    for key in ("data.max_input_seq_length", f"{generation}.vllm_cfg.max_model_len"):
        if is_number(left.get(key)) and is_number(total) and left[key] >= total:
            draft.drop(key, "repeats another key")
    if left.get("policy.tokenizer.chat_template", ...) is None:
        left["policy.tokenizer.chat_template"] = "plain"  # in NeMo-RL an explicit null means no template
    if f"{generation}.temperature" in left:
        left.setdefault(f"{generation}.val_temperature", left[f"{generation}.temperature"])
    for key, same in {
        f"{generation}.val_top_p": f"{generation}.top_p",
        f"{generation}.val_top_k": f"{generation}.top_k",
        f"{generation}.vllm_cfg.precision": "policy.precision",
        f"{_MEGATRON}.pipeline_dtype": "policy.precision",
    }.items():
        if left.get(key) == left.get(same):
            draft.drop(key, "repeats another key")
