"""Hands vLLM new weights. Stacked experts take three calls of its loader a layer, and not three an expert.

vLLM 0.32.0's models cut a stack into its experts again, though the loader of their parameters takes it whole. So stacks
go to that loader directly, inside vLLM's own reload. vLLM still takes each rank's slice, converts the layer to its
kernel's layout, and copies it to where the CUDA graphs read.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from tp.models import stacks

_LOADS = {"gate_up_proj": ("w13_weight", ("w1", "w3")), "down_proj": ("w2_weight", ("w2",))}
"""For each stack, vLLM's parameter and its names for the projections."""
_RELOAD_LOG = "vllm.model_executor.model_loader.reload.inplace"


def update_weights(llm: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """``llm`` is a `vllm.LLM` whose worker is in this process. Experts may come stacked, or one by one."""
    (model,) = llm.apply_model(lambda model: model)
    with _without_lora_layers(model):
        _reload(llm, model, weights)


@contextmanager
def _without_lora_layers(model: nn.Module) -> Iterator[None]:
    """They rename the parameters that they wrap, and the loaders of gpt-oss and DeepSeek then do not find those."""
    from vllm.lora.layers import BaseLayerWithLoRA

    modules = model.named_modules(remove_duplicate=False)
    wrappers: dict[str, Any] = {path: one for path, one in modules if isinstance(one, BaseLayerWithLoRA)}
    for path, wrapper in wrappers.items():
        model.set_submodule(path, wrapper.base_layer)
    try:
        yield
    finally:
        for path, wrapper in wrappers.items():
            model.set_submodule(path, wrapper)


def _reload(llm: Any, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    loader = _StackLoader(_expert_layers(model))
    if llm.llm_engine.model_config.hf_config.model_type == "gpt_oss":
        weights = _for_gpt_oss(model, weights, loader.loaded)
    log = logging.getLogger(_RELOAD_LOG)
    log.addFilter(loader.is_news)
    try:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": loader.without_stacks(weights)})
    finally:
        log.removeFilter(loader.is_news)


def _for_gpt_oss(model: Any, weights: Iterable[tuple[str, Tensor]], loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Its loader in 0.32.0 copies stacks and sinks past the parameters' own loaders, and a reload loses those copies.

    It takes the right way for one expert at a time. ``loaded`` gets the parameters that are filled here.
    """
    from vllm.distributed import get_tp_group

    for name, tensor in weights:
        module, _, kind = name.rpartition(".")
        if module.endswith(".experts"):
            yield from ((f"{module}.{number}.{kind}", own) for number, own in enumerate(tensor))
        elif kind == "sinks":
            path = f"model.layers.{_layer_number(name)}.attn.sinks"
            sinks = model.get_parameter(path)
            sinks.weight_loader(sinks, tensor.split(len(sinks))[get_tp_group().rank_in_group])
            loaded.add(path)
        else:
            yield name, tensor


def _expert_layers(model: nn.Module) -> dict[int, tuple[str, Any]]:
    """By its layer's number, each module of experts with its path in vLLM's model."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return {_layer_number(path): (path, one) for path, one in model.named_modules() if isinstance(one, RoutedExperts)}


def _layer_number(name: str) -> int:
    return int(re.findall(r"layers\.(\d+)\.", name)[0])


class _StackLoader:
    def __init__(self, layers: dict[int, tuple[str, Any]]) -> None:
        self._layers = layers
        self.loaded: set[str] = set()
        """The parameters that were filled past the model's own loader."""

    def without_stacks(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """What is left for the model's own loader. A stack that no layer takes whole is left as its experts."""
        for name, tensor in weights:
            if not stacks.is_stack(name):
                yield name, tensor
            elif not self._load(name, tensor):
                members = stacks.members(name, len(tensor))
                yield from zip(members, tensor.flatten(0, 1).chunk(len(members)), strict=True)

    def _load(self, name: str, stack: Tensor) -> bool:
        kind = name.rpartition(".")[2]
        path, layer = self._layers.get(_layer_number(name), ("", None))
        if layer is None or not _takes_whole(layer, len(stack)):
            return False
        target, projections = _LOADS[kind]
        for projection, part in zip(projections, stack.chunk(len(projections), 1), strict=True):
            parameter = getattr(layer, target)
            parameter.weight_loader(parameter, part, target, shard_id=projection, expert_id=0)
        self.loaded.add(f"{path}.{target}")
        return True

    def is_news(self, record: logging.LogRecord) -> bool:
        """vLLM warns of the parameters that the model's own loader did not fill. The stacks' are taken off the list."""
        if not str(record.msg).startswith("Following weights were not loaded") or not isinstance(record.args, tuple):
            return True
        listed: Any = record.args[0]
        missing = listed - self.loaded
        record.args = (missing,)
        return bool(missing)


def _takes_whole(layer: Any, count: int) -> bool:
    """Whether the layer has just these experts, in their order, as plain gated matrices."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    has_all = not layer.use_ep and layer.local_num_experts == count
    is_plain = isinstance(layer.quant_method, UnquantizedFusedMoEMethod) and layer.moe_config.is_act_and_mul
    return bool(has_all and is_plain)
