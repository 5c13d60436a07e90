"""Models that are published in FP8 or MXFP4, against transformers' own dequantising."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.fixtures.models import tensors
from tests.support.jobs import grpo_config, run_method
from tests.trainer.test_checkpoints import exported, save_at
from tp.errors import InputError
from tp.models.faults import config_faults, require_weights
from tp.models.shapes import read_shape

pytestmark = pytest.mark.slow
BLOCK = 48
"""It divides few sizes, so most tensors end in a part of a block, as some of DeepSeek-V3's do."""


def in_fp8(name, tensor):
    """The tensors for the files, and the model's."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    if not name.endswith("proj.weight"):
        return {name: tensor}, tensor
    rows, columns = tensor.shape
    scales = (torch.rand(-(-rows // BLOCK), -(-columns // BLOCK)) + 0.5) / 1000
    values = (tensor * 1000).clamp(-400, 400).to(torch.float8_e4m3fn)
    padded = torch.nn.functional.pad(values.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    whole = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.bfloat16)[:rows, :columns]
    return {name: values, f"{name}_scale_inv": scales}, whole


def in_mxfp4(name, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


FORMS = {
    "deepseek_v3": (in_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}),
    "gpt_oss": (in_mxfp4, {"quant_method": "mxfp4"}),
}


@pytest.fixture(scope="module", params=FORMS)
def quantized(request, tiny_models, tmp_path_factory):
    """The folder, and the tensors that it stands for. DeepSeek's has a layer for multi-token prediction."""
    quantize, settings = FORMS[request.param]
    plain = tiny_models(request.param)
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("quantized") / "m", ignore=shutil.ignore_patterns("model*"))
    originals = {name: tensor.bfloat16() for name, tensor in tensors(plain).items()}
    if request.param == "deepseek_v3":
        originals["model.layers.4.eh_proj.weight"] = torch.randn(128, 256).bfloat16() / 20
    torch.manual_seed(0)
    stored, whole = {}, {}
    for name, tensor in originals.items():
        parts, whole[name] = quantize(name, tensor)
        stored |= parts
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, whole


def test_it_is_accepted_with_a_notice(quantized):
    folder, _ = quantized
    require_weights(folder, read_shape(folder))
    [notice] = config_faults(folder)
    assert notice.warning
    assert "tp dequantises it as it loads" in notice.message


def test_load_then_export_gives_transformers_bfloat16(ranks, quantized, tmp_path):
    folder, whole = quantized
    ranks(2, save_at, folder, tmp_path, [{"tp": 2, "ep": 2}])
    to = exported(folder, tmp_path, 0, tmp_path / "out")
    torch.testing.assert_close(tensors(to), whole, atol=0, rtol=0)
    assert "quantization_config" not in json.loads((to / "config.json").read_text())


def test_vllm_samples_from_it(ranks, quantized, tmp_path):
    config = grpo_config(tmp_path, quantized[0], grpo={"max_num_steps": 1})
    assert ranks(1, run_method, "grpo", tmp_path / "run", config)[0][1]["train/logprob_gap"] < 1e-4


def test_scales_that_are_lost_are_named(quantized, tmp_path):
    folder = shutil.copytree(quantized[0], tmp_path / "broken")
    stored = tensors(folder)
    lost = next(name for name in stored if name.endswith(("_scale_inv", "_scales")) and ".layers.1." in name)
    save_file({name: one.clone() for name, one in stored.items() if name != lost}, folder / "model.safetensors")
    with pytest.raises(InputError, match=lost.removesuffix("_scale_inv")):
        require_weights(folder, read_shape(folder))
