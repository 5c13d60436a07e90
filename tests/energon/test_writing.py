"""`tp data --to-energon`, the cooker that reads its shards, and the manual's examples."""

import base64
import io
import json
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from PIL import Image

import tp as api
from tests.fixtures.shards import chat, noise
from tests.support.jobs import write_rows
from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.data.energon import writer
from tp.data.energon.cooker import generic_conversation, load_cooker
from tp.data.energon.folder import _samples
from tp.data.energon.loader_config import EnergonCookerConfig
from tp.data.energon.processor import Processor, open_image
from tp.data.rows import BadRow
from tp.data.tokens import ChatTokenizer

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/energon.md").read_text()
CAT, DOG = noise(1), noise(2, kind="jpeg")
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.jpg").write_bytes(DOG)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def cooked(folder, split="train"):
    shards = sorted(folder.glob(f"{split}-*.tar"))
    return [generic_conversation(files) for shard in shards for _, files in _samples(shard)]


def test_every_way_to_name_images(tp, folder):
    address = "data:image/png;base64," + base64.b64encode(CAT).decode()
    llava = [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]
    indexed = [IMAGE | {"media_index": 1}, text("Q"), IMAGE | {"media_index": 0}]
    cases = [
        ({"Image": "cat.png", "question": "Q", "answer": "A"}, [IMAGE, text("Q")], [CAT]),
        ({"image": "cat.png", "conversations": llava}, [IMAGE, text("Q")], [CAT]),
        (
            {"images": ["dog.jpg", "cat.png"], "messages": chat("<image> or <image>", "A")},
            [IMAGE, text(" or "), IMAGE],
            [DOG, CAT],
        ),
        ({"images": [str(folder / "dog.jpg")], "messages": chat([text("Q"), IMAGE], "A")}, [text("Q"), IMAGE], [DOG]),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": address}}], "A")}, [IMAGE], [CAT]),
        (
            {"messages": chat(indexed, "A"), "media": [IMAGE | {"path": "cat.png"}, IMAGE | {"path": "dog.jpg"}]},
            [IMAGE, text("Q"), IMAGE],
            [DOG, CAT],
        ),
        ({"prompt": "What is <image> in SVG?", "chosen": "A", "rejected": "B"}, "What is <image> in SVG?", []),
    ]
    write_rows(folder / "rows.jsonl", [row for row, _, _ in cases])
    report = tp("data", "rows.jsonl", "--to-energon", "out", "--json").json()
    assert report == {"dir": str(folder / "out"), "train": 7, "val": 0, "images": 8, "skipped": 0}
    found = [(one.messages, one.images) for one in cooked(folder / "out")]
    assert found == [(chat(question, "A"), images) for _, question, images in cases]


def test_images_are_not_passed_over_in_silence(tp, folder):
    write_rows(folder / "rows.jsonl", [{"image": "cat.png", "question": "Q", "answer": "A"}])
    assert "'image', which the model does not see" in tp("data", "rows.jsonl", "--as", "conversations").err
    assert not tp("data", "rows.jsonl", "--to-energon", "out").err
    assert "holds Energon shards" in tp("data", "out").err


def test_parquet_holds_its_images_and_tools_are_kept(tp, folder):
    import pyarrow.parquet

    tools = [{"type": "function", "function": {"name": "look"}}]
    row = {"image": {"bytes": CAT, "path": "gone.png"}, "question": "Q", "answer": "A", "tools": json.dumps(tools)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "rows.parquet")
    assert tp("data", "rows.parquet", "--to-energon", "out").code == 0
    [one] = cooked(folder / "out")
    assert (one.images, one.tools) == ([CAT], tools)


def test_rows_are_cut_into_splits_and_shards_alike_each_time(tp, folder, monkeypatch):
    from megatron.energon import WorkerConfig, load_dataset

    monkeypatch.setattr(writer, "SHARD_SAMPLES", 6)
    write_rows(folder / "rows.jsonl", [{"question": f"{number}?", "answer": number} for number in range(20)])
    names = ["odd {0..1} name", "again"]
    for name in names:
        assert tp("data", "rows.jsonl", "--to-energon", name, "--holdout", 0.2).code == 0
    splits = {split: cooked(folder / names[0], split) for split in ("train", "val")}
    assert sorted(int(one.messages[1]["content"]) for rows in splits.values() for one in rows) == list(range(20))
    workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
    for split, counts in (("train", [6, 6, 4]), ("val", [4])):
        [found] = (
            load_dataset(folder / names[0])
            .get_datasets(training=False, split_part=split, worker_config=workers)
            .datasets
        )
        assert [shard.count for shard in found.dataset.shards] == counts
    assert len({(folder / name / ".nv-meta/index.uuid").read_text() for name in names}) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "there is no image gone.png"),
        ({"image": "rows.jsonl"}, "cannot be read"),
        ({"image": "https://example.invalid/cat.png"}, "download it"),
        ({"image": 7}, "give its path"),
        ({"image": "cat.png", "question": "<image><image>"}, "lists 1 image(s), and its messages have 2 place(s)"),
        ({"question": [{"type": "video", "path": "cat.png"}]}, "text and images only"),
        ({"answer": " "}, "is empty"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_left(tp, folder, row, message):
    good = {"question": "Q", "answer": "A"}
    write_rows(folder / "rows.jsonl", [good, good | row])
    before = set(folder.iterdir())
    code, _, err = tp("data", "rows.jsonl", "--to-energon", "out")
    assert (code, set(folder.iterdir())) == (2, before)
    assert "rows.jsonl:2: " in err
    assert message in err
    assert tp("data", "rows.jsonl", "--to-energon", "out", "--skip-bad-rows", "--json").json()["skipped"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to-energon .", "exists already"),
        ("--to-energon cat.png", "exists already"),
        ("--to-energon cat.png/out", "cannot write"),
        ("--to-energon out --holdout 0.5", "no prompt to train on"),
        ("--to-energon out --holdout nan", "a share from 0"),
        ("--holdout 0.5", "needs --to-energon"),
        ("--to-energon out --as pairs", "leave out"),
    ],
)
def test_wrong_flags(tp, folder, flags, message):
    write_rows(folder / "rows.jsonl", [{"question": "Q", "answer": "A"}])
    code, _, err = tp("data", "rows.jsonl", *flags.split())
    assert (code, (folder / "cat.png").read_bytes()) == (2, CAT)
    assert message in err


@pytest.mark.parametrize(
    ("indices", "members", "message"),
    [
        ([0, 0], ["png"], "exactly once"),
        ([], ["png"], "exactly once"),
        ([1], ["png"], "exactly once"),
        (["0"], ["png"], "exactly once"),
        ([0], ["jpg"], "has no jpg file, only json, png"),
    ],
)
def test_each_media_item_is_referred_to_once(indices, members, message):
    messages = chat([text("Q"), *(IMAGE | {"media_index": index} for index in indices)], "A")
    row = {"messages": messages, "media": [IMAGE | {"member": member} for member in members]}
    with pytest.raises(BadRow, match=message):
        load_cooker(EnergonCookerConfig(), "qwen")({"json": json.dumps(row).encode(), "png": CAT})


def test_an_image_is_read_as_a_viewer_shows_it():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # turned on its side
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(file, "png", exif=exif)
    image = open_image(file.getvalue())
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


def processor_of(model, pictured=True):
    tokenizer = ChatTokenizer(TokenizerConfig(), str(model), Context(model, model))
    return Processor(tokenizer, model if pictured else None)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("idefics3", {"do_image_splitting": False}), ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 64}})],
)
def test_the_image_processor_takes_options(vision_models, architecture, options):
    processor, conversation = processor_of(vision_models(architecture)), api.Conversation(chat([IMAGE], "A"), [CAT])
    usual, small = (api.GenericSFT(processor, images).encode(conversation) for images in ({}, options))
    assert len(small.ids) < len(usual.ids)
    assert sum(small.trained) == sum(usual.trained) == 2
    with pytest.raises(api.InputError, match=r"did you mean size\?"):
        api.GenericSFT(processor, {"sizes": 3})
    with pytest.raises(api.InputError, match="refuses these"):
        api.GenericSFT(processor, {"size": "large"})


def test_an_image_token_in_the_text_is_refused(vision_models):
    with pytest.raises(BadRow, match=r"has 0 image\(s\), but <image> is 1 time"):
        processor_of(vision_models("idefics3")).encode(api.Conversation(chat("What is <image>?", "A")))


def test_the_manual(tp, lab, experiment, vision_models, tiny_model, monkeypatch):
    (lab.root / "cat.png").write_bytes(CAT)
    (lab.root / "pictures.jsonl").write_text("\n".join(re.findall(r"\| `(\{.*\})` \|", PAGE)))
    [command] = blocks("sh")
    assert "2 train, 1 val, 3 images" in tp(*shlex.split(command)[1:]).out
    for number, config in enumerate(blocks("yaml")):
        experiment(config, f"x{number}", "sft")
        code, _, err = tp("validate", f"x{number}", "--model", vision_models("idefics3"))
        assert code == 0, err
    assert generic_conversation({"json": blocks("json")[0].encode(), "png": CAT}).images == [CAT]

    monkeypatch.setitem(sys.modules, "manual", module := ModuleType("manual"))
    exec(blocks("python")[0], vars(module))
    assert [one.name for one in module.tp_cookers() + module.tp_task_encoders()] == ["caption", "all_tokens"]
    assert processor_of(vision_models("idefics3")).encode(module.caption({"txt": b"A", "jpg": DOG})).images
    assert all(module.AllTokens(processor_of(tiny_model, False)).encode(api.Conversation(chat("Q", "A"))).trained)
