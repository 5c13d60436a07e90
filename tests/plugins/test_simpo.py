"""The tutorial's method, against the same loss computed with transformers."""

import re
from pathlib import Path

import pytest

import tp as api
from tests.fixtures.models import load_model
from tests.support.jobs import SUMS, run_method, write_rows

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "plugins/tp-simpo/tp_simpo").glob("*.py"))
PAIRS = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "no idea"} for row in SUMS[:4]]


def test_it_is_short_and_uses_only_the_public_api():
    text = "".join(file.read_text() for file in SOURCES)
    assert len(text.splitlines()) < 100
    assert set(re.findall(r"\btp\.(\w+)", text)) <= set(api.__all__)
    assert not re.search(r"from tp[. ]", text)


def test_the_tutorial_shows_its_code():
    page = (ROOT / "docs/plugins.md").read_text()
    assert all(f"```python\n{file.read_text()}```" in page for file in SOURCES)


@pytest.mark.slow
def test_its_first_loss_is_simpos_and_it_learns(ranks, tiny_model, tmp_path):
    import torch
    from transformers import AutoTokenizer

    config = {
        "policy": {"model_name": str(tiny_model), "train_global_batch_size": 4, "optimizer": {"kwargs": {"lr": 1e-3}}},
        "data": {"train": write_rows(tmp_path / "pairs.jsonl", PAIRS)},
        "simpo": {"beta": 2.5, "gamma": 0.7, "max_num_epochs": 4},
        "checkpointing": {"enabled": False},
    }
    logged = ranks(2, run_method, "simpo", tmp_path / "run", config)[0]
    model, tokenizer = load_model(tiny_model), AutoTokenizer.from_pretrained(tiny_model)

    def reward(prompt, response):
        asked = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
        ids = torch.tensor([asked + tokenizer.encode(f"{response}<|im_end|>")])
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return 2.5 * logprobs[len(asked) - 1 :].mean()

    margins = torch.stack([reward(p["prompt"], p["chosen"]) - reward(p["prompt"], p["rejected"]) for p in PAIRS])
    assert logged[1]["train/loss"] == pytest.approx(-(margins - 0.7).sigmoid().log().mean().item(), abs=1e-4)
    assert logged[4]["train/loss"] < logged[1]["train/loss"] / 2
