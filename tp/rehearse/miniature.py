"""The model, the layout and the settings of a job, made small. The vocabulary and the length limit stay as they are."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tp.config.incomplete import known_values
from tp.config.schema import Section
from tp.extend.family import Head
from tp.models.shapes import Overrides, read_shape, trained_config
from tp.plan.choice import KEYS, Choice

_TEXT = {
    "num_hidden_layers": 2,
    "max_window_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse"],
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_VISION = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 64,
    "num_heads": 2,
    "num_attention_heads": 2,
    "fullatt_block_indexes": [0],
    "deepstack_visual_indexes": [0],
}
_COMPANIONS = ("*.json", "*.jinja", "*.txt", "*.model")


def small_choice(planned: Choice, ranks: int) -> Choice:
    """Two ranks can be split in one way only, so the kind that is likeliest to go wrong is kept."""
    kind = next((name for name in ("cp", "ep", "tp", "pp") if getattr(planned, name) > 1), None)
    sizes: dict[str, Any] = {name: ranks if name == kind else 1 for name in ("cp", "ep", "tp", "pp")}
    return replace(planned, **sizes, vllm_tp=min(ranks, planned.vllm_tp), tokens=min(planned.tokens, Choice.tokens))


def small_config(config: Any, model: Path, choice: Choice) -> Any:
    policy = config.policy
    forced = {f"policy.{key}": getattr(choice, field) for field, key in KEYS.items()}
    forced |= {f"policy.megatron_cfg.num_layers_in_{end}_pipeline_stage": None for end in ("first", "last")}
    forced |= {"policy.model_name": str(model), "policy.tokenizer.name": policy.tokenizer.name or policy.model_name}
    return _shrunk(config, forced, "")


def _shrunk(section: Section, forced: Mapping[str, Any], prefix: str) -> Section:
    changes = section.miniature()
    for name, value in known_values(section).items():
        if prefix + name in forced:
            changes[name] = forced[prefix + name]
        elif isinstance(value, Section) and name not in changes:
            changes[name] = _shrunk(value, forced, f"{prefix}{name}.")
        elif isinstance(value, list) and name not in changes and all(isinstance(one, Section) for one in value):
            changes[name] = [_shrunk(one, {}, "") for one in value]
    return section.model_copy(update=changes)


def small_dimensions(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json with smaller numbers under transformers' usual keys. It goes for nested text configs too."""
    small = {key: value and _TEXT.get(key, value) for key, value in config.items()}
    if "hidden_size" in config:
        small |= {key: _TEXT[key] for key in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")}
    if kinds := config.get("layer_types"):
        small["layer_types"] = [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]
    if by_layer := config.get("per_layer_config"):  # as transformers saves Gemma 4, whose last layer is global
        sizes = {"head_dim": _TEXT["global_head_dim"], "num_key_value_heads": _TEXT["num_key_value_heads"]}
        small["per_layer_config"] = {"1": {key: sizes[key] for key in next(iter(by_layer.values())) if key in sizes}}
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    rotated = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    head = 32 if rotated == 1 else 64
    # Latent attention keeps the sizes of its cache, since vLLM on a CPU takes no others.
    if config.get("head_dim") and "kv_lora_rank" not in config:
        small["head_dim"] = head
    if "mrope_section" in rope:
        pairs = int(head * rotated) // 2
        small[key] = rope | {"mrope_section": [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]}
    if text := config.get("text_config"):
        small["text_config"] = small_dimensions(text)
    if vision := config.get("vision_config"):
        sizes = {key: value for key, value in _VISION.items() if vision.get(key) or isinstance(value, int)}
        small["vision_config"] = vision | sizes
    return small


def save_small_model(
    real: Path, folder: Path, head: Head = "vocabulary", seed: int = 0, overrides: Overrides = None
) -> int:
    """Returns the number of its parameters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    folder.mkdir()
    for file in (file for pattern in _COMPANIONS for file in real.glob(pattern)):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    dimensions = json.dumps(small_dimensions(trained_config(real, overrides)))
    (folder / "config.json").write_text(dimensions)
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if read_shape(folder).vision else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    if head == "scalar":
        model.score = torch.nn.Linear(read_shape(folder).hidden, 1, bias=False)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(dimensions)  # in the form that the real one has
    return int(model.num_parameters())
