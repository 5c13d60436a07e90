"""Reads weights by their Hugging Face names, one at a time, from a model's folder or from a checkpoint of it.

It needs neither Megatron nor other ranks.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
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
from tp.models import quantized, stacks
from tp.models.adapters import EXPERTS, TRANSPOSED, Adapter, peft_name
from tp.models.hub import WEIGHT_INDEX
from tp.models.shapes import read_config
from tp.models.shards import SCALAR_HEAD, weight_map
from tp.runs.checkpoints import Checkpoint
from tp.trainer.dequantise import from_fp8, from_mxfp4

TENSORS = "tensors"


class Stored(Protocol):
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, the untrained ones included."""

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """A tensor, or some of its rows and columns."""


class Safetensors:
    """A quantized model's tensors come in bfloat16, and without their scales."""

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
        self._config = read_config(folder) if (folder / "config.json").exists() else {}
        self._quantization = quantized.method(self._config)
        self._last_fp8 = lru_cache(maxsize=1)(self._from_fp8)  # a rank may read many pieces of one tensor

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}
        return quantized.model_shapes(stored, self._config)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        if not self._is_quantized(name):
            return self._as_stored(name, index)
        if self._quantization == "mxfp4":
            blocks = self._as_stored(name + quantized.MXFP4_BLOCKS, index)
            return from_mxfp4(blocks, self._as_stored(name + quantized.MXFP4_SCALES, index))
        tensor = self._last_fp8(name)
        return tensor[index if tensor.dim() == 2 else index[:1]]

    def _is_quantized(self, name: str) -> bool:
        companion = quantized.FP8_SCALES if self._quantization == "fp8" else quantized.MXFP4_BLOCKS
        return self._quantization is not None and name + companion in self._files

    def _from_fp8(self, name: str) -> Tensor:
        scales = self._as_stored(name + quantized.FP8_SCALES)
        return from_fp8(self._as_stored(name), scales, quantized.fp8_block(self._config))

    def _as_stored(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        view = self._files[name].get_slice(name)
        tensor: Tensor = view[(index if len(view.get_shape()) == 2 else index[:1]) or ...]
        return tensor

    def dtype(self, name: str) -> torch.dtype:
        if self._is_quantized(name):
            return torch.bfloat16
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
        self._recent = lru_cache(maxsize=4)(self.own)  # each expert's projections ask for its layer's A and B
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
        tensor = tensor.view(self._shapes[name])
        if self.adapter and (change := self._change(name)) is not None:
            tensor = tensor.float() + self.adapter.scale * change
        return tensor[index if tensor.dim() == 2 else index[:1]]

    def _change(self, name: str) -> Tensor | None:
        """B times A, where the adapter reaches that tensor."""
        if factors := self._factors(name + TRANSPOSED):
            return (factors[1] @ factors[0]).mT
        if factors := self._factors(name):
            return factors[1] @ factors[0]
        place = stacks.place_of(name)
        if place and (factors := self._factors(place[0])):
            _, expert, projection = place
            return factors[1][expert].split(self._shapes[name][0])[projection] @ factors[0][expert]
        return None

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """A and B. Those of a stack are [experts, rank, inputs] and [experts, outputs, rank]."""
        assert self.adapter
        if f"weight.{peft_name(name, 'A')}" not in self._metadata.state_dict_metadata:
            return None
        down, up = (self._recent(peft_name(name, factor)) for factor in "AB")
        if stacks.is_stack(name.removesuffix(TRANSPOSED)):
            return down.unflatten(1, (self.adapter.rank, -1)), up.unflatten(1, (-1, self.adapter.rank))
        return down, up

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
    """Stands in for weights that a checkpoint is about to replace. It gives NaN for all that is trained."""

    def __init__(self, stored: Stored, shape: ModelShape) -> None:
        self._stored = stored
        self._buffers = {source.name for weight in weight_map(shape) if weight.is_buffer for source in weight.sources}
        self._shapes = stored.shapes()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        if name in self._buffers:
            return self._stored.read(name, index)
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
        "target_modules": [module for module in adapter.modules if module != EXPERTS],
        "bias": "none",
    }
    if adapter.has_experts:
        config["target_parameters"] = [f"{EXPERTS}.{kind}" for kind in stacks.PROJECTIONS]
        tensors = dict(_as_in_peft(name, tensor, adapter.rank) for name, tensor in tensors.items())
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_file({name: one.to("cpu", copy=True) for name, one in tensors.items()}, folder / "adapter_model.safetensors")


def _as_in_peft(name: str, tensor: Tensor, rank: int) -> tuple[str, Tensor]:
    """peft wraps the experts' module once for each stack, and lays all experts' factors out as one matrix."""
    stack, _, factor = name.partition(".lora_")
    stack = stack.removesuffix(TRANSPOSED)
    if not stacks.is_stack(stack):
        return name, tensor
    module, _, kind = stack.rpartition(".")
    wrapped = f"{module}.base_layer" if kind == "gate_up_proj" else module
    if factor.startswith("A"):
        matrix = tensor.reshape(len(tensor) * rank, -1)
    else:
        matrix = tensor.reshape(len(tensor), -1, rank).permute(1, 2, 0).flatten(1)
    return f"{wrapped}.lora_{factor}", matrix.contiguous()
