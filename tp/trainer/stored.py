"""Reads weights by their Hugging Face names, one at a time, from a model's folder or from a checkpoint of it.

It needs neither Megatron nor other ranks.
"""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.models.adapters import Adapter, peft_name
from tp.models.hub import WEIGHT_INDEX
from tp.models.shards import SCALAR_HEAD
from tp.runs.checkpoints import Checkpoint

TENSORS = "tensors"


class Stored(Protocol):
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, the untrained ones included."""

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """A tensor, or some of its rows and columns."""


class Safetensors:
    def __init__(self, folder: Path, name: str = "model.safetensors") -> None:
        single = folder / name
        index = folder / WEIGHT_INDEX
        names = {single.name} if single.exists() or not index.exists() else None
        self._files: dict[str, Any] = {}
        for name in sorted(names or set(json.loads(index.read_bytes())["weight_map"].values())):
            try:
                file = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {folder / name} ({error}); copy or download it again") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        view = self._files[name].get_slice(name)
        tensor: Tensor = view[(index if len(view.get_shape()) == 2 else index[:1]) or ...]
        return tensor

    def dtype(self, name: str) -> torch.dtype:
        is_scalar = not self._files[name].get_slice(name).get_shape()
        return self.read(name, () if is_scalar else (slice(1),)).dtype


class Trained:
    """The weights as of a checkpoint. An adapter is merged, and what was not trained comes from ``base``."""

    def __init__(self, checkpoint: Checkpoint, base: Stored) -> None:
        self._base = base
        self._shapes = base.shapes()
        lora = checkpoint.state["trainer"]["adapter"]
        self.adapter = Adapter(lora["rank"], lora["alpha"], tuple(lora["modules"])) if lora else None
        self._reader = FileSystemReader(checkpoint.path / TENSORS)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, True)
        stored = self._metadata.state_dict_metadata
        self.names = [key.removeprefix("weight.") for key in stored if key.startswith("weight.")]
        """What the checkpoint itself holds."""
        if not self.adapter and (foreign := set(self.names).difference(self._shapes)):
            raise InputError(f"this model has no {min(foreign)}; name the model that the checkpoint was trained from")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        tensor = self.own(name)
        if tensor is None:
            tensor = self._base.read(name)
        elif tensor.numel() != prod(self._shapes[name]):
            raise InputError(
                f"the checkpoint's {name} does not fit this model; name the model that it was trained from"
            )
        if self.adapter and (down := self.own(peft_name(name, "A"))) is not None:
            tensor = tensor.float() + self.adapter.scale * (self.own(peft_name(name, "B")) @ down)
        tensor = tensor.view(self._shapes[name])
        return tensor[index if tensor.dim() == 2 else index[:1]]

    def own(self, name: str) -> Any:
        """The checkpoint's float32 matrix of that name, or None."""
        key = f"weight.{name}"
        entry: Any = self._metadata.state_dict_metadata.get(key)
        if entry is None:
            return None
        tensor = torch.empty(entry.size)
        planner = DefaultLoadPlanner()
        planner.set_up_planner({key: tensor}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor


class Unread:
    """Stands in for weights that a checkpoint is about to replace. It reads only their shapes, and gives NaN."""

    def __init__(self, stored: Stored) -> None:
        self._shapes = stored.shapes()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        tensor = torch.tensor(torch.nan).expand(self._shapes[name])
        return tensor[index if tensor.dim() == 2 else index[:1]]


class _WithZeroHead:
    def __init__(self, base: Stored, hidden: int) -> None:
        self._base = base
        self._head = torch.zeros(1, hidden)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._base.shapes() | {SCALAR_HEAD: tuple(self._head.shape)}

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        return self._head[index] if name == SCALAR_HEAD else self._base.read(name, index)


def has_scalar_head(checkpoint: Checkpoint) -> bool:
    """Whether its policy is a reward model."""
    return bool(checkpoint.state.get("trainer", {}).get("head") == "scalar")


def with_new_head(stored: Stored, shape: ModelShape) -> Stored:
    """A scalar head that the model's files lack starts at zero."""
    if shape.head == "scalar" and SCALAR_HEAD not in stored.shapes():
        return _WithZeroHead(stored, shape.hidden)
    return stored


def stored_weights(model: Path, checkpoint: Path | None, shape: ModelShape) -> Stored:
    """A model, or a run's copy of a checkpoint of it. The copy of an adapter has in ``init`` what lay under that."""
    if checkpoint is None:
        return with_new_head(Safetensors(model), shape)
    if "trainer" not in Checkpoint.read(checkpoint).state:  # another framework's, which is a model's folder
        return with_new_head(Safetensors(checkpoint), shape)
    under = checkpoint / "init"
    return Trained(Checkpoint.read(checkpoint), stored_weights(model, under if under.exists() else None, shape))


def write_adapter(folder: Path, adapter: Adapter, tensors: Mapping[str, Tensor], base: str) -> None:
    """As peft saves one, which is also how vLLM takes it."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": list(adapter.modules),
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_file({name: one.to("cpu", copy=True) for name, one in tensors.items()}, folder / "adapter_model.safetensors")
