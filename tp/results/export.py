"""Writes a checkpoint as a Hugging Face folder, one shard in memory at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tp.data.tokens import ChatTokenizer
from tp.errors import InputError, JobError
from tp.models.hub import WEIGHT_INDEX, local_folder
from tp.models.shapes import read_config, trained_config
from tp.models.shards import SCALAR_HEAD
from tp.results.export_classifier import name_classifier
from tp.results.export_tokenizer import name_end_tokens, write_tokenizer
from tp.results.model_card import model_card
from tp.results.tasks import Export
from tp.results.weights import Weights
from tp.runs.disks import is_full_disk
from tp.runs.job import Job
from tp.runs.run import Run
from tp.trainer.stored import Safetensors, Stored, Trained, write_adapter

SHARD_BYTES = 2 << 30


def run(job: Job) -> None:
    if job.rank == 0:
        export(task := Export.of(job.dir))
        print(f"exported to {task.to}")


def export(task: Export) -> None:
    """The folder appears when it is complete."""
    task.check()
    assert task.subject.run is not None
    try:
        _write_folder(task, Run(Path(task.subject.run)))
    except (OSError, SafetensorError) as error:
        fix = "free some space or quota, or choose another --to" if is_full_disk(error) else "nothing was written"
        raise JobError(f"cannot export to {task.to}: {error}; {fix}") from None


def _write_folder(task: Export, source: Run) -> None:
    weights = Weights.of(task.subject)
    target = Path(task.to)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        adapter = write_model(weights, draft, merge=task.merge, dtype=task.dtype)
        (draft / "README.md").write_text(model_card(source, weights, adapter))
        for file in draft.glob("*.safetensors"):  # safetensors makes its files private
            shutil.copymode(draft / "README.md", file)
        draft.rename(target)


def write_model(weights: Weights, folder: Path, *, merge: bool = True, dtype: str | None = None) -> bool:
    """Returns whether it wrote an adapter."""
    weights.require_sound()
    stored = weights.trained()
    original = Safetensors(weights.folder)
    dtype = dtype or _needed_dtype(weights, stored, original)
    chosen = getattr(torch, dtype) if dtype else None
    tokenizer = ChatTokenizer(weights.tokenizer, weights.model_name, weights.context)
    write_tokenizer(tokenizer, weights.folder, folder)
    if isinstance(stored, Trained) and stored.adapter and not merge:
        if weights.began_with:
            raise InputError("this adapter sits on another run's weights, which peft cannot find; add --merge")
        tensors = {name: stored.own(name).to(chosen or torch.float32) for name in stored.names}
        base = local_folder(weights.model_name, weights.context)
        write_adapter(folder, stored.adapter, tensors, os.path.abspath(base) if base else weights.model_name)
        if "vision_config" in (base_config := read_config(weights.folder)):
            _aim_at_whole_model(folder / "adapter_config.json", base_config)
        return True
    # Some tied models store their embedding twice.
    embedding = f"{weights.shape.prefix}embed_tokens.weight"
    copies = {"lm_head.weight": embedding} if weights.shape.tied else {}

    names = list(original.shapes())
    is_classifier = weights.shape.head == "scalar"
    if is_classifier:
        names = [*(name for name in names if name not in ("lm_head.weight", SCALAR_HEAD)), SCALAR_HEAD]

    def read(name: str) -> Tensor:
        was = original.dtype(embedding if name == SCALAR_HEAD else name)
        return stored.read(copies.get(name, name)).to(chosen if chosen and was.is_floating_point else was, copy=True)

    config = trained_config(weights.folder, weights.overrides) | dict(weights.shape.sampling_config)
    name_end_tokens(config, tokenizer)
    if is_classifier:
        name_classifier(config, tokenizer)
    _write_shards(folder, names, read)
    if dtype:
        for section in (config, config.get("text_config", {})):
            section.pop("torch_dtype", None)
            section["dtype"] = dtype
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return False


def _aim_at_whole_model(file: Path, base: dict[str, Any]) -> None:
    """The tensors' names are those of the model with its towers. As a causal LM, peft would find none of them."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as CLASSES

    config = json.loads(file.read_text()) | {"exclude_modules": ".*(vision|visual|audio).*"}
    if name := CLASSES.get(base["model_type"]):
        config |= {"task_type": None, "auto_mapping": {"base_model_class": name, "parent_library": "transformers"}}
    file.write_text(json.dumps(config, indent=2))


def _needed_dtype(weights: Weights, stored: Stored, original: Safetensors) -> str | None:
    """None keeps the base's types. They will not do where the run computed in float32 and they would round that."""
    if weights.checkpoint is None or weights.checkpoint.state["trainer"]["precision"] != "float32":
        return None
    narrow = ((stored.read(name), was) for name in original.shapes() if (was := original.dtype(name)).itemsize < 4)
    return "float32" if any(not torch.equal(one, one.to(was).to(one.dtype)) for one, was in narrow) else None


def _write_shards(folder: Path, names: list[str], read: Callable[[str], Tensor]) -> None:
    def shards() -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        size = 0
        for name in names:
            tensor = read(name)
            if shard and size + tensor.nbytes > SHARD_BYTES:
                yield shard
                shard.clear()
                size = 0
            shard[name] = tensor
            size += tensor.nbytes
        yield shard

    contents = []
    total = 0
    for number, shard in enumerate(shards()):
        save_file(shard, folder / str(number), {"format": "pt"})
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, held in enumerate(contents):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(contents):05}.safetensors")
        files |= dict.fromkeys(held, file.name)
    (folder / WEIGHT_INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
