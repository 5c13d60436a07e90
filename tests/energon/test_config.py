"""The settings, and what the login node refuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.fixtures.shards import chat, noise, numbered, prepare
from tests.fixtures.toy import _forget_plugins
from tp.data.energon.folder import locate
from tp.data.energon.loader_config import (
    EnergonCookerConfig,
    EnergonLoaderConfig,
    EnergonSourceConfig,
    EnergonTaskEncoderConfig,
)
from tp.lab.resolve import resolve, resolve_on_node
from tp.lab.snapshot import take

CONFIG = """
policy: {{model_name: {model}}}
data:
  backend: energon
  train: {{path: {path}, split: train}}
  validation: {{path: {path}, split: val}}
  energon:
    model_family: text
"""


def test_defaults():
    assert EnergonSourceConfig(path="a", split="b").model_dump() == {
        "path": "a",
        "split": "b",
        "virtual_epoch_length": 0,
        "limit": None,
    }
    assert EnergonLoaderConfig(model_family="qwen").model_dump() == {
        "model_family": "qwen",
        "num_workers": 8,
        "shuffle_buffer_size": 1000,
        "max_samples_per_sequence": None,
        "packing_buffer_size": None,
        "batch_grouping": "auto",
        "processor_adapter": "hf_multimodal",
        "topology_mapper": "default",
        "task_encoder": {"name": "generic_sft", "options": {}},
        "cookers": [{"name": "generic_conversation", "options": {}, "has_subflavors": None}],
        "seed_offset": 0,
        "prefetch_factor": 2,
        "checkpoint_every_sec": 60,
        "watchdog_timeout_seconds": 60,
    }


def test_a_bare_string_is_a_name():
    assert EnergonTaskEncoderConfig.model_validate("mine") == EnergonTaskEncoderConfig(name="mine")
    assert EnergonCookerConfig.model_validate("mine") == EnergonCookerConfig(name="mine")


@pytest.mark.parametrize(
    "wrong",
    [
        {"model_family": None},
        {"num_workers": -1},
        {"shuffle_buffer_size": -1},
        {"max_samples_per_sequence": 0},
        {"packing_buffer_size": 0},
        {"batch_grouping": "none"},
        {"processor_adapter": "other"},
        {"topology_mapper": "other"},
        {"prefetch_factor": 0},
        {"checkpoint_every_sec": 0},
        {"watchdog_timeout_seconds": 0},
        {"cookers": []},
        {"cookers": ["a", {"name": "b", "has_subflavors": {"x": 1}}]},
        {"cookers": [{"has_subflavors": {"x": [1]}}]},
    ],
    ids=str,
)
def test_ranges(wrong):
    with pytest.raises(ValidationError):
        EnergonLoaderConfig.model_validate({"model_family": "text", **wrong})


@pytest.fixture
def made(experiment, tiny_model, shards, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("plugin"))
    _forget_plugins()
    yield experiment(CONFIG.format(model=tiny_model, path=shards), method="sft")
    _forget_plugins()


@pytest.mark.slow
class TestOnTheLoginNode:
    def test_it_goes_over_the_base_config_without_torch(self, made):
        script = (
            "import sys; from tp.lab.lab import Lab; from tp.lab.resolve import resolve;"
            "print(resolve(Lab.find().experiment('x')).warnings, {'torch', 'megatron.energon'} & {*sys.modules})"
        )
        assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "set()"]

    @pytest.mark.parametrize(
        ("setting", "message"),
        [
            ("data.backend=energn", "did you mean energon?"),
            ("data.backend=files", "data.backend is files; set that to energon"),
            ("data.energon.model_family=llava", "choose from text, qwen, smolvlm"),
            ("data.energon.model_family=qwen", "a qwen3 model; use text"),
            ("data.energon.num_worker=1", "did you mean data.energon.num_workers?"),
            ("data.energon.num_workers=-1", "data.energon.num_workers is out of range at -1; use a value ≥ 0"),
            ("data.energon.task_encoder=generic_stf", "did you mean generic_sft?"),
            ("data.energon.task_encoder.options.image=1", "unknown key image; did you mean images?"),
            ("data.energon.cookers=[generic]", "unknown cooker generic"),
            ("data.energon.cookers=[{has_subflavors: {form: chat}}]", "no cooker takes"),
            ("data.energon.cookers=[{options: {member: txt}}]", "train-0.tar/train-0_0: has no txt file"),
            ("data.energon.cookers=[caption]", "caption raised KeyError: 'txt'"),
            ("data.energon.cookers=[caption, generic_conversation]", "put it last"),
            ("data.train.path=nowhere", "there is no"),
            ("data.train.path=configs", "--to-energon"),
            ("data.train.path=s3://bucket/set", "reads shards from a file system"),
            ("data.validation.split=validation", "has no split validation"),
            ("data.train.limit=3", "applies to validation only"),
            ("data.validation.virtual_epoch_length=3", "applies to training only"),
        ],
    )
    def test_refusals(self, tp, made, setting, message):
        code, _, err = tp("validate", "x", "-s", setting)
        assert code == 2
        assert message in err

    def test_a_component_must_support_the_family(self, tp, made, vision_models):
        vision = ["--model", vision_models("idefics3"), "-s", "data.energon.model_family=smolvlm"]
        assert tp("validate", "x", *vision).code == 0
        encoder = "data.energon.task_encoder={name: diary, options: {file: a}}"
        assert "diary supports model_family text only" in tp("validate", "x", *vision, "-s", encoder).err
        assert "use smolvlm" in tp("validate", "x", *vision, "-s", "data.energon.model_family=qwen").err

    def test_grpo_refuses_a_model_that_it_cannot_sample_from(self, tp, experiment, vision_models):
        experiment()
        assert "cannot sample from" in tp("validate", "x", "--model", vision_models("idefics3")).err

    def test_warnings(self, made):
        [packs] = resolve(made, overrides=["data.energon.packing_buffer_size=9"]).warnings
        assert "before the learning rate has decayed" in packs
        assert not resolve(made, overrides=["data.energon.packing_buffer_size=9", "sft.max_num_steps=5"]).warnings
        [holdout] = resolve(made, overrides=["data.validation=null"]).warnings
        assert "nothing is validated" in holdout

    def test_first_samples_and_records_are_read(self, tp, made, tmp_path):
        question = [{"type": "image", "media_index": 0}]
        sample = {"json": {"messages": chat(question, "a"), "media": [{"type": "image", "member": "png"}]}}
        folder = prepare(tmp_path / "set", {"train": [*numbered([1]), sample | {"png": noise(0)}]})
        assert "train.tar/train_1: has an image, and model_family is text" in tp(*flag(folder)).err
        assert tp(*flag(folder), "-s", "data.skip_bad_rows=true").code == 0
        for name, content, message in [
            ("train.tar", "not a tar", "cannot read"),
            (".nv-meta/split.yaml", "[1]", "not as Energon writes them"),
            (".nv-meta/dataset.yaml", "__class__: TextWebdataset", "does not name CrudeWebdataset"),
            (".nv-meta/dataset.yaml", "{", "cannot read"),
        ]:
            (folder / name).write_text(content)
            assert message in tp(*flag(folder)).err

    def test_metadatasets_are_followed(self, tp, made, shards, tmp_path):
        file = tmp_path / "mix.yaml"
        file.write_text(json.dumps({"splits": {"train": {"blend": [{"path": str(shards), "subflavors": {"a": 1}}]}}}))
        assert "set data.train.virtual_epoch_length" in tp(*flag(file)).err
        fixed = [*flag(file), "-s", "data.train.virtual_epoch_length=5", "-s", "data.validation=null"]
        assert tp(*fixed, "-s", "data.energon.cookers=[{has_subflavors: {a: 1}}]").code == 0
        assert "no cooker takes" in tp(*fixed, "-s", "data.energon.cookers=[{has_subflavors: {a: 2}}]").err
        file.write_text(json.dumps({"splits": {"train": {"path": "mix.yaml"}}}))
        assert "includes itself" in tp(*fixed).err

    def test_shards_in_the_experiment_are_read_in_place(self, made, shards, tmp_path):
        shutil.copytree(shards, made.folder / "set")
        inputs = resolve(made, overrides=["data.train.path=set"]).inputs
        take(made, tmp_path / "snapshot")
        assert not list((tmp_path / "snapshot").rglob("*.tar"))
        on_node = resolve_on_node(tmp_path / "snapshot", inputs)
        assert locate(on_node.config.data.train, on_node.context) == made.folder / "set"


def flag(path):
    return "validate", "x", "--train-data", path
