"""Parameter counts, against transformers' own."""

import json
import re
from importlib.resources import files

import pytest
import yaml

from tests.fixtures.models import FAMILIES, MORE_FAMILIES, WITH_TOWER, model_class
from tests.fixtures.shards import VISION
from tp.extend.registry import components
from tp.models.faults import config_faults, require_faithful
from tp.models.shapes import read_shape, shipped_shape
from tp.models.shards import weight_map
from tp.plan.flops import Flops
from tp.plan.parameters import ParameterCount

REAL = {
    "DeepSeek-V3": "deepseek-ai",
    "Qwen3.5-35B-A3B": "Qwen",
    "gemma-4-26B-A4B": "google",
    "gpt-oss-20b": "openai",
    "Llama-3.1-70B": "meta-llama",
    "Llama-3.1-8B": "meta-llama",
    **dict.fromkeys(["Qwen2.5-1.5B-Instruct", "Qwen3-1.7B", "Qwen3-30B-A3B", "Qwen3-8B", "Qwen3.5-9B"], "Qwen"),
}
UNNAMED_SIZES = {"glm4.5-air.yaml": "-106b", "glm4.7-flash.yaml": "-30b"}


def by_transformers(folder):
    """Of the text model alone."""
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = model_class("qwen3_5" if hasattr(config, "vision_config") else "llama").from_config(config)
    return sum(one.numel() for one in {*model.get_decoder().parameters(), model.get_output_embeddings().weight})


@pytest.mark.slow
@pytest.mark.field
def test_real_models(field_data):
    folders = sorted(field_data.glob("*model-configs/*"))
    assert {folder.name for folder in folders} >= REAL.keys()
    for folder in folders:
        assert ParameterCount(read_shape(folder)).parameters == by_transformers(folder), folder.name
        assert [finding for finding in config_faults(folder) if "dequantises" not in finding.message] == []


@pytest.mark.slow
def test_a_tiny_model_of_every_family(tiny_models, vision_models, tmp_path):
    from transformers import AutoModelForCausalLM

    for family in WITH_TOWER:
        AutoModelForCausalLM.from_pretrained(tiny_models(family)).save_pretrained(tmp_path / family)
    folders = [*map(tiny_models, FAMILIES | MORE_FAMILIES), *map(vision_models, VISION), *tmp_path.iterdir()]
    builtin = {name for name, one in components("model_families").items() if "tp.models" in one.shape.__module__}
    assert {read_shape(folder).family for folder in folders} >= builtin
    for folder in folders:
        require_faithful(folder, read_shape(folder))
        assert ParameterCount(read_shape(folder)).parameters == by_transformers(folder), folder.name


@pytest.mark.field
@pytest.mark.parametrize("name", REAL)
def test_shipped_shapes_are_the_real_ones(field_data, name):
    real, shipped = read_shape(next(field_data.glob(f"*model-configs/{name}"))), shipped_shape(f"{REAL[name]}/{name}")
    assert weight_map(real) == weight_map(shipped)
    assert Flops.of(real, None) == Flops.of(shipped, None)
    assert real.max_positions == shipped.max_positions


def test_a_dense_first_layer_is_counted_beside_the_experts():
    whole, mixed = (shipped_shape("Qwen/Qwen3-30B-A3B", mlp_only_layers=dense) for dense in ([], [0]))
    experts, mlp = 128 * 2048 * (3 * 768 + 1), 3 * 2048 * 6144
    assert ParameterCount(mixed).parameters == ParameterCount(whole).parameters - experts + mlp


def test_every_fragment_has_a_shape_of_the_size_in_its_name():
    for fragment in (files("tp.recipes") / "configs/models").iterdir():
        name = yaml.safe_load(fragment.read_text())["policy"]["model_name"]
        if "VL" in name:
            continue
        size = re.search(r"(?<=-)[\d.]+[bm]\b", UNNAMED_SIZES.get(fragment.name, fragment.name))[0]
        named = float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]]
        assert ParameterCount(shipped_shape(name)).parameters == pytest.approx(
            named, rel=0.25 if size == "1b" else 0.1
        ), name


def test_a_folders_own_config_wins(tp, experiment, lab):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 16}
    config |= {"num_attention_heads": 2, "vocab_size": 10, "max_position_embeddings": 2048}
    (folder := lab.root / "Qwen/Qwen3-8B").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    experiment()
    plan = tp("plan", "x", "--profile", "h200:1", "--model", "Qwen/Qwen3-8B", "--json").json()
    assert plan["parameters"] == 2 * 10 * 8 + 4 * 8 * 8 + 3 * 8 * 16 + 3 * 8
    for wrong in ({"num_hidden_layers": "1"}, {"num_attention_heads": 0}, {"vocab_size": None}, {"rope_scaling": 3}):
        (folder / "config.json").write_text(json.dumps(config | wrong))
        code, _, err = tp("plan", "x", "--profile", "h200:1", "--model", "Qwen/Qwen3-8B")
        assert (code, "config.json" in err, len(err.splitlines())) == (2, True, 1)
