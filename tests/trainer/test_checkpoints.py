"""Checkpoints fit every layout, and give back the model's own tensors."""

import json
import shutil
from itertools import cycle, product

import pytest
import torch
from safetensors.torch import save_file

from tests.fixtures.models import FAMILIES, MORE_FAMILIES, WITH_EXPERTS, load_model, tensors
from tests.support.parity import batches, figures, start_trainer, token_logprobs
from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.runs.checkpoints import Checkpoints

pytestmark = pytest.mark.slow


def save(trainer, run, step=1):
    from tp.device import world

    (tensors := Checkpoints(run).draft(step) / "tensors").mkdir(parents=True, exist_ok=True)
    trainer.stage(tensors)()
    if world.rank() == 0:
        Checkpoints(run).publish(step, {}, {"trainer": trainer.state()})
    world.barrier()


def change_layout(folder, run, before, after, **both):
    steps = batches(4)
    trainer = start_trainer(folder, **before, **both)
    figures(trainer, steps[:2])
    save(trainer, run)
    unbroken = figures(trainer, steps[2:])
    trainer, checkpoint = start_trainer(folder, **after, **both), Checkpoints(run).latest()
    trainer.restore(checkpoint.path / "tensors", checkpoint.state["trainer"])
    return unbroken, figures(trainer, steps[2:])


@pytest.mark.parametrize(
    ("family", "before", "after", "both"),
    [
        ("qwen3", {"tp": 2}, {"pp": 2}, {}),
        ("llama", {}, {"tp": 2}, {}),
        ("qwen3_moe", {"ep": 2}, {"tp": 2}, {}),
        ("qwen3_5", {"tp": 2}, {}, {}),
        ("gpt_oss", {"ep": 2}, {"cp": 2}, {}),
        ("deepseek_v3", {"cp": 2}, {"tp": 2, "ep": 2}, {"setup": {"resuming": True}}),
        ("qwen3_5_moe", {"ep": 2}, {"pp": 2}, {"lora_cfg": {"enabled": True, "target_modules": ["experts"]}}),
        ("qwen2", {"tp": 2}, {}, {"lora_cfg": {"enabled": True, "target_modules": ["k_proj", "down_proj"]}}),
    ],
)
def test_a_run_goes_on_at_another_layout(ranks, tiny_models, tmp_path, family, before, after, both):
    unbroken, resumed = ranks(2, change_layout, tiny_models(family), tmp_path, before, after, **both)[0]
    assert resumed == pytest.approx(unbroken, rel=1e-4)


def test_bfloat16_resumes_exactly_from_the_master_weights(ranks, tiny_model, tmp_path):
    unbroken, resumed = ranks(2, change_layout, tiny_model, tmp_path, {}, {}, precision="bfloat16")[0]
    assert resumed == unbroken


def exported(folder, run, step, to, overrides=(), **options):
    from tp.results.export import write_model
    from tp.results.weights import Weights

    to.mkdir()
    checkpoint = Checkpoints(run).find(str(step))
    weights = Weights(str(folder), TokenizerConfig(), Context(to, to), checkpoint, overrides=dict(overrides))
    write_model(weights, to, **options)
    return to


def save_at(folder, run, layouts):
    streamed = []
    for step, (settings, precision) in enumerate(zip(layouts, cycle(["float32", "bfloat16"]))):
        save(trainer := start_trainer(folder, precision=precision, **settings), run, step)
        streamed.append({name: tensor.clone() for name, tensor in trainer.weights()})
    return streamed


@pytest.mark.parametrize("family", FAMILIES)
def test_load_then_export_is_bit_for_bit_from_every_layout(ranks, tiny_models, tmp_path, monkeypatch, family):
    monkeypatch.setattr("tp.results.export.SHARD_BYTES", 500_000)
    folder, original = tiny_models(family), tensors(tiny_models(family))
    layouts = [{}, {"tp": 2}, {"tp": 4}, {"pp": 2}, {"tp": 2, "pp": 2}, {"pp": 4}]
    layouts += [{"ep": 4}, {"ep": 2, "tp": 2, "pp": 2}] if family == "qwen3_moe" else []
    for step, streamed in enumerate(ranks(4, save_at, folder, tmp_path, layouts)[-1]):
        to = exported(folder, tmp_path, step, tmp_path / str(step))
        torch.testing.assert_close(tensors(to), original, atol=0, rtol=0)
        assert streamed.keys() == {name for name in original if "visual" not in name}
        assert all(torch.equal(tensor, original[name].to(tensor.dtype)) for name, tensor in streamed.items())
    assert len(set(json.loads((to / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1


def save_each(folders, run):
    for family, folder in folders.items():
        save_at(folder, run / family, [{"tp": 2, "ep": 2 if family in WITH_EXPERTS else 1}, {"pp": 2}])


def test_the_other_families_export_bit_for_bit_too(ranks, tiny_models, tmp_path):
    folders = {family: tiny_models(family) for family in (*MORE_FAMILIES, "gemma4_text")}
    ranks(2, save_each, folders, tmp_path)
    for (family, folder), step in product(folders.items(), (0, 1)):
        to = exported(folder, tmp_path / family, step, tmp_path / f"{family}-{step}")
        torch.testing.assert_close(tensors(to), tensors(folder), atol=0, rtol=0)


def trained(folder, run, **settings):
    trainer = start_trainer(folder, **settings)
    figures(trainer, batches(2))
    save(trainer, run)
    return trainer.logprobs([batches(1)[0][0]])[0][1]


def by_vllm(folder, adapter, sample):
    from tp.device.vllm import engine_options
    from tp.models.shapes import read_shape

    options = engine_options("cpu", folder, read_shape(folder), 128)
    import os

    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(
        str(folder), dtype="float32", enable_lora=True, distributed_executor_backend="external_launcher", **options
    )
    asked = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": sample.ids}, asked, lora_request=LoRARequest("a", 1, str(adapter)))
    return [output.prompt_logprobs[i][token].logprob for i, token in enumerate(sample.ids) if sample.trained[i]]


def test_an_exported_adapter_gives_the_trainers_logprobs_in_peft_in_vllm_and_merged(ranks, tiny_model, tmp_path):
    import peft

    expected = pytest.approx(ranks(2, trained, tiny_model, tmp_path, tp=2, lora_cfg={"enabled": True})[0], abs=1e-4)
    adapter, sample = exported(tiny_model, tmp_path, 1, tmp_path / "adapter", merge=False), batches(1)[0][0][1]
    assert all("lora_" in name for name in tensors(adapter))
    assert token_logprobs(load_model(tiny_model), sample).tolist() != expected
    assert token_logprobs(peft.PeftModel.from_pretrained(load_model(tiny_model), adapter), sample).tolist() == expected
    assert (
        token_logprobs(load_model(exported(tiny_model, tmp_path, 1, tmp_path / "merged")), sample).tolist() == expected
    )
    assert ranks(1, by_vllm, tiny_model, adapter, sample)[0] == expected


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "gemma4_text"])
def test_an_adapter_on_experts_gives_the_trainers_logprobs_in_peft_and_merged(ranks, tiny_models, tmp_path, family):
    import peft

    folder = tiny_models(family)
    lora = {"enabled": True, "target_modules": ["experts"] + ["q_proj"] * (family != "gpt_oss")}
    expected = pytest.approx(ranks(2, trained, folder, tmp_path, tp=2, ep=2, lora_cfg=lora)[0], abs=1e-4)
    adapter, sample = exported(folder, tmp_path, 1, tmp_path / "adapter", merge=False), batches(1)[0][0][1]
    assert token_logprobs(load_model(folder), sample).tolist() != expected
    assert token_logprobs(peft.PeftModel.from_pretrained(load_model(folder), adapter), sample).tolist() == expected
    assert token_logprobs(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), sample).tolist() == expected
    assert token_logprobs(load_model(exported(folder, tmp_path, 1, tmp_path / "merged")), sample).tolist() == expected


def test_export_loses_nothing_by_its_types_and_writes_both_copies_of_a_tied_embedding(ranks, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors*"))
    halves = {name: tensor.bfloat16() for name, tensor in tensors(tiny_model).items()}
    save_file(halves | {"lm_head.weight": halves["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    ranks(1, save_at, base, tmp_path / "untrained", [{}])
    torch.testing.assert_close(tensors(exported(base, tmp_path / "untrained", 0, tmp_path / "same")), tensors(base))
    for precision in ("bfloat16", "float32"):
        ranks(1, trained, base, tmp_path / precision, precision=precision)
        found = tensors(exported(base, tmp_path / precision, 1, tmp_path / f"as-{precision}"))
        assert {tensor.dtype for tensor in found.values()} == {getattr(torch, precision)}
        assert torch.equal(found["lm_head.weight"], found["model.embed_tokens.weight"])
        assert not torch.equal(found["lm_head.weight"].bfloat16(), halves["model.embed_tokens.weight"])
    narrow = exported(base, tmp_path / "float32", 1, tmp_path / "narrow", dtype="float16")
    assert {tensor.dtype for tensor in tensors(narrow).values()} == {torch.float16}
