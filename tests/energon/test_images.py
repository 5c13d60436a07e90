"""Image-and-text SFT, from a data file to loss and gradient norm, against transformers."""

import io
import json
from functools import cache

import pytest
import torch
from PIL import Image

from tests.fixtures.shards import VISION, chat, noise, own_processor
from tests.support.jobs import run_method
from tests.support.parity import by_transformers, policy
from tp.config.schema import Context
from tp.data.energon.attachments import with_images
from tp.data.energon.writer import write_shards
from tp.data.source import Source
from tp.data.source_config import SourceConfig

pytestmark = pytest.mark.slow
IMAGES = {"wide.png": noise(1, 40, 16), "tall.png": noise(2, 16, 32), "small.png": noise(3, 8, 8)}
STEPS = 3
# Each turn is a list of texts and images' names.
ROWS = [
    [["wide.png", "What is it?"], ["A wide one."]],
    [["Compare ", "tall.png", " with ", "small.png"], ["Unlike."], ["And ", "wide.png"], ["Wider still."]],
    [["No image here."], ["True."]],
    [["tall.png", "What is it?"], ["A tall one."]],
    [["small.png"], ["Small."], ["tall.png", "Nothing follows this."]],
]


def messages(row):
    def part(item):
        return {"type": "image", "path": item} if item in IMAGES else {"type": "text", "text": item}

    return chat(*([part(item) for item in turn] for turn in row))


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictured")
    for name, content in IMAGES.items():
        (folder / name).write_bytes(content)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": messages(row)}) + "\n" for row in ROWS))
    source = Source(SourceConfig(data_path="rows.jsonl"), Context(folder, folder), None, with_images)
    write_shards(source, folder / "shards")
    return folder / "shards"


@cache
def expected(folder):
    """The whole model of transformers on each whole conversation, with everything but the language model frozen."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in ("language_model", "text_model", "lm_head")))
    processor = own_processor(folder)

    def inputs(turns, ask=False):
        text = processor.apply_chat_template(messages(turns), tokenize=False, add_generation_prompt=ask)
        images = [Image.open(io.BytesIO(IMAGES[item])) for turn in turns for item in turn if item in IMAGES]
        return processor(text=[text], images=images or None, return_tensors="pt")

    def loss(model, rows):
        losses = []
        for row in rows:
            whole = inputs(row)
            ids, logits = whole["input_ids"][0], model(**whole, use_cache=False).logits[0]
            for turn in range(1, len(row), 2):
                start = inputs(row[:turn], ask=True)["input_ids"].shape[1]
                stop = start + len(row[turn][0]) + 1  # a token for each character, and the end token
                logprobs = logits[start - 1 : stop - 1].log_softmax(-1)
                losses.append(-logprobs.gather(1, ids[start:stop, None]))
        return torch.cat(losses).mean()

    return by_transformers(model, [ROWS] * STEPS, loss)


def config(folder, architecture, shards, energon=(), **settings):
    loader = {"model_family": VISION[architecture][0], "num_workers": 0, **dict(energon)}
    return {
        "policy": policy(folder, **{"budget": 256, "train_global_batch_size": len(ROWS), **settings}),
        "data": {"backend": "energon", "train": {"path": str(shards)}, "energon": loader},
        "sft": {"max_num_epochs": STEPS},
        "checkpointing": {"enabled": False},
    }


def figures(logged):
    return [logged[step][f"train/{name}"] for step in sorted(logged) if step for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("architecture", VISION)
def test_every_architecture_matches_at_tp2_and_pp2(ranks, vision_models, pictured, tmp_path, architecture):
    folder = vision_models(architecture)
    logged = ranks(4, run_method, "sft", tmp_path / "run", config(folder, architecture, pictured, tp=2, pp=2))[0]
    assert figures(logged) == pytest.approx(expected(folder), rel=1e-4)


@pytest.mark.parametrize(
    ("architecture", "count", "settings"),
    [
        ("qwen3_vl", 2, {"tp": 2, "megatron": {"sequence_parallel": True, "activation_checkpointing": True}}),
        ("qwen3_vl", 4, {"tp": 2, "cp": 2, "megatron": {"sequence_parallel": True}}),
        ("qwen3_5", 2, {"budget": 1, "energon": {"num_workers": 2}}),
        ("idefics3", 1, {"train_global_batch_size": 1, "energon": {"packing_buffer_size": 8, "num_workers": 1}}),
    ],
    ids=["sequence parallel", "context parallel", "two replicas with workers", "one pack"],
)
def test_no_option_changes_the_gradient(ranks, vision_models, pictured, tmp_path, architecture, count, settings):
    folder = vision_models(architecture)
    logged = ranks(count, run_method, "sft", tmp_path / "run", config(folder, architecture, pictured, **settings))[0]
    assert figures(logged) == pytest.approx(expected(folder), rel=1e-4)
