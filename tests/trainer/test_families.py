"""The public names for a family, and a model that the trainer gets right and vLLM does not."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.jobs import SUMS, write_rows
from tp import families
from tp.errors import InputError
from tp.models.shapes import read_shape

FAULT = "tp cannot sample from this model: its head_dim is 64, and vLLM would take 32"


@pytest.fixture
def qwen2(tmp_path):
    def make(head_dim):
        (folder := tmp_path / f"qwen2-{head_dim}").mkdir()
        sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4}
        config = {"model_type": "qwen2", "vocab_size": 107, "max_position_embeddings": 8192, "head_dim": head_dim}
        (folder / "config.json").write_text(json.dumps(config | sizes))
        (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
        return folder

    return make


@pytest.mark.parametrize(("method", "samples"), [("grpo", True), ("reinforce", True), ("sft", False), ("dpo", False)])
def test_only_the_methods_that_sample_refuse_it(tp, experiment, qwen2, method, samples):
    experiment(method=method)
    assert tp("validate", "x", "--model", qwen2(32)).code == 0
    code, _, err = tp("validate", "x", "--model", qwen2(64))
    assert (code, FAULT in err) == (2 if samples else 0, samples)


@pytest.mark.parametrize("command", [("eval", "--data", "sums.jsonl"), ("serve",)])
def test_it_is_neither_scored_nor_served(tp, lab, qwen2, command):
    write_rows(lab.root / "sums.jsonl", SUMS)
    (model := qwen2(64)).joinpath("model.safetensors").touch()
    code, _, err = tp(command[0], model, *command[1:], "--profile", "local")
    assert code == 2 and FAULT in err and not any(lab.runs.glob("*/run.json"))


@pytest.mark.slow
def test_no_engine_starts_on_it(qwen2):
    from tp.device.vllm import engine_options

    with pytest.raises(InputError, match=FAULT):
        engine_options("cpu", model := qwen2(64), read_shape(model), 64)


@pytest.mark.slow
def test_the_manuals_family_reads_a_llama_as_tps_own_does(tiny_models):
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    exec(page.split("```python")[1].split("```")[0], example := {})
    folder = tiny_models("llama")
    own = replace(read_shape(folder), unused_tensors=())
    assert example["shape"](json.loads((folder / "config.json").read_text())) == own


def test_the_manual_has_every_public_name():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    assert [name for name in families.__all__ if f"`{name}" not in page] == []
