"""The model that trains is the one that transformers would load."""

import json
import shutil

import pytest

from tests.fixtures.models import FAMILIES, PLUGIN_FAMILIES, load_model
from tp.errors import InputError
from tp.models.faults import config_faults, require_faithful
from tp.models.shapes import read_shape

pytestmark = pytest.mark.slow


@pytest.fixture
def copy_of(tiny_models, tmp_path):
    def copy(family="qwen3", **changes):
        folder = shutil.copytree(tiny_models(family), tmp_path / family)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return copy


def check(folder):
    require_faithful(folder, read_shape(folder))


def rewrite(folder, change):
    """The first file's tensors."""
    from safetensors.torch import load_file, save_file

    file = min(folder.glob("*.safetensors"))
    tensors = load_file(file)
    save_file(tensors | change(tensors), file)


@pytest.mark.parametrize("family", [*FAMILIES, *PLUGIN_FAMILIES])
def test_what_transformers_saves_has_no_fault(tiny_models, family):
    check(tiny_models(family))
    assert not list(config_faults(tiny_models(family)))


@pytest.mark.field
def test_published_configs_have_none(field_data):
    folders = list((field_data / "model-configs").iterdir())
    assert folders and not [finding for folder in folders for finding in config_faults(folder)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"has model\.layers\.3\..* and 10 more tensors, which a qwen3 model"),
        ({"num_hidden_layers": 5}, r"lacks model\.layers\.4\."),
        ({"intermediate_size": 64}, r"is \[96, 128\], and its config.json implies \[64, 128\]"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"final_logit_softcapping": 30}, "sets final_logit_softcapping, which tp would not follow"),
        ({"is_causal": False}, "sets is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
    ],
)
def test_a_config_that_does_not_fit(copy_of, changes, message):
    with pytest.raises(InputError, match=message):
        check(copy_of(**changes))


def test_other_keys_are_warned_of(copy_of):
    findings = list(config_faults(copy_of(attention_dropout=0.1, auto_map={"a": "b"}, unsloth_version="1")))
    assert [(one.warning, one.message.rpartition("config.json")[2]) for one in findings] == [
        (True, ": it sets attention_dropout, and tp trains without dropout"),
        (True, " sets auto_map, which tp ignores"),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "cannot read .*No such file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "bytes, and its header says"),
        (lambda file: file.write_bytes(b""), "is damaged"),
        (lambda file: file.write_text("version https://git-lfs.example/spec/v1"), "Git LFS pointer"),
    ],
)
def test_a_file_that_is_not_whole(copy_of, damage, message):
    damage(max((folder := copy_of()).glob("*.safetensors")))
    with pytest.raises(InputError, match=message):
        check(folder)


def test_fp8_weights_are_refused_with_or_without_their_declaration(copy_of):
    import torch

    folder = copy_of()
    rewrite(folder, lambda tensors: {name: one.to(torch.float8_e4m3fn) for name, one in tensors.items()})
    with pytest.raises(InputError, match=r"is quantized: its .* is F8_E4M3"):
        check(folder)
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(InputError, match="as its hf_quant_config"):
        check(folder)


def test_a_tied_model_may_store_its_head_only_as_a_copy(copy_of):
    folder = copy_of()
    rewrite(folder, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    check(folder)
    rewrite(folder, lambda tensors: {"lm_head.weight": tensors["lm_head.weight"] * 2})
    with pytest.raises(InputError, match="set tie_word_embeddings to false"):
        check(folder)


@pytest.mark.parametrize("theta", [{}, {"rope_theta": 500.0}])
def test_yarn_beside_rope_parameters_is_what_transformers_computes(copy_of, theta):
    import torch

    from tp.trainer.model import _frequencies

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256} | theta
    folder = copy_of(rope_scaling=yarn, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    theirs = load_model(folder).model.rotary_emb
    frequencies, factor = _frequencies(read_shape(folder).attention.rotary)
    assert torch.equal(frequencies, theirs.inv_freq) and factor == theirs.attention_scaling > 1
    assert ["rope_theta of 500 is lost" in one.message for one in config_faults(folder)] == [True] * (not theta)


@pytest.mark.parametrize("keeps_names", [True, False])
def test_qwen3_5_as_a_causal_model_saves_it(tiny_models, tmp_path, ranks, keeps_names):
    from transformers import AutoModelForCausalLM

    from tests.support.parity import batches, by_tp, by_transformers

    whole = tiny_models("qwen3_5")
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(tmp_path, save_original_format=keeps_names)
    check(tmp_path)
    assert read_shape(tmp_path).prefix == ("model.language_model." if keeps_names else "model.")
    assert ranks(1, by_tp, tmp_path, batches(1))[0] == pytest.approx(by_transformers(whole, batches(1)), rel=1e-4)
