"""From pairs to a folder that transformers loads, and on to a reward in GRPO."""

import json

import pytest
import torch

from tests.fixtures.models import save_model
from tests.lab.test_manual import blocks
from tests.support.jobs import grpo_config, write_rows
from tests.support.rl import first_step, load_classifier, noting_groups, save_classifier
from tp.runs.metrics import read_metrics
from tp.runs.store import RunStore

pytestmark = pytest.mark.slow
PAIR = {"prompt": "1+1?", "chosen": "It is 2.", "rejected": "No."}
# It ends with the tokenizer's pad token.
TERSE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


def score(folder, messages):
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        return load_classifier(folder)(**inputs).logits.item()


@pytest.mark.parametrize(("family", "template"), [("llama", TERSE), ("qwen3", None)], ids=["untied", "tied"])
def test_the_export_scores_as_the_run_did(tp, lab, experiment, tmp_path, family, template):
    model = save_model(tmp_path / "base", family, pad_token_id=2)
    rows = write_rows(lab.root / "pairs.jsonl", [PAIR])
    policy = {"model_name": str(model), "tokenizer": {"chat_template": template}, "optimizer": {"kwargs": {"lr": 1e-3}}}
    config = {"policy": policy | {"train_global_batch_size": 1}, "data": {"train": rows, "validation": rows}}
    experiment(method="rm").config_file.write_text(json.dumps(config | {"rm": {"max_num_epochs": 3}}))
    assert tp("submit", "x", "--profile", "local:1", "--wait").code == 0
    first, *_, last = read_metrics(RunStore(lab.runs).find("x").dir)
    assert (first["train/loss"], last["val/accuracy"]) == (pytest.approx(0.6931, abs=1e-4), 1)

    folder = tmp_path / "exported"
    assert tp("export", "x", "--to", folder).code == 0
    scope = {"folder": folder}
    exec(*blocks("rm.md", "python"), scope)
    assert scope["score"].item() == pytest.approx(last["val/reward_chosen"], rel=1e-4)
    assert "writes no text" in tp("eval", "x", "--profile", "local:1", "--dry-run").err

    experiment(blocks("rm.md", "yaml")[0].replace("/models/my-rm", str(folder)), name="y")
    flags = ["--profile", "h200:1", "--dry-run", "--train-data", rows["data_path"]]
    assert tp("validate", "y") == (0, "", "")
    assert "is a reward model" in tp("submit", "y", *flags, "--model", folder).err
    assert "is a reward model" in tp("submit", "y", *flags, "--model", model, "--init-from", "x").err


@pytest.mark.parametrize("key", ["tensor_model_parallel_size", "pipeline_model_parallel_size"])
def test_a_classifier_with_its_own_tokenizer_is_a_reward(ranks, tiny_model, tmp_path, key):
    folder = save_classifier(tmp_path / "rm", save_model(tmp_path / "base", "llama", hidden_size=64, pad_token_id=2))
    (folder / "chat_template.jinja").write_text(TERSE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {token: i if i < 3 else 101 - i for token, i in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = grpo_config(tmp_path, tiny_model, grpo={"max_num_steps": 2}, policy={"megatron_cfg": {key: 2}})
    config["rewards"] += [{"name": "reward_model", "options": {"model_name": str(folder)}, "weight": 3}]
    results = ranks(2, noting_groups, "grpo", tmp_path / "run", config)
    for group in first_step(results)[1]:
        for one in group.trajectories:
            expected = score(folder, [*group.example.prompt, {"role": "assistant", "content": one.text}])
            assert one.parts["reward_model"] == pytest.approx(expected, abs=1e-4)
            assert one.reward == pytest.approx(one.parts["score"] + 3 * expected, abs=1e-3)
    last = results[0][0][2]
    assert last["val/reward"] == pytest.approx(last["val/reward/score"] + 3 * last["val/reward/reward_model"])
