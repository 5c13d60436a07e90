"""Hands vLLM new weights. Stacked experts take three calls of its loader a layer, and not three an expert.

vLLM 0.32.0's models cut a stack into its experts again, though the loader of their parameters takes it whole. So stacks
go to that loader directly, inside vLLM's own reload. vLLM still takes each rank's slice, converts the layer to its
kernel's layout, and copies it to where the CUDA graphs read.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from tp.models import stacks

_LOADS = {"gate_up_proj": ("w13_weight", ("w1", "w3")), "down_proj": ("w2_weight", ("w2",))}
"""For each stack, vLLM's parameter and its names for the projections."""
_RELOAD_LOG = "vllm.model_executor.model_loader.reload.inplace"


def update_weights(llm: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """``llm`` is a `vllm.LLM` whose worker is in this process. Experts may come stacked, or one by one."""
    (layers,) = llm.apply_model(_expert_layers)
    loader = _StackLoader(layers)
    log = logging.getLogger(_RELOAD_LOG)
    log.addFilter(loader.is_news)
    try:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": loader.without_stacks(weights)})
    finally:
        log.removeFilter(loader.is_news)


def _expert_layers(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """By the name in a checkpoint, each layer of experts with its path in vLLM's model."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return {one.layer_name: (path, one) for path, one in model.named_modules() if isinstance(one, RoutedExperts)}


class _StackLoader:
    def __init__(self, layers: dict[str, tuple[str, Any]]) -> None:
        self._layers = layers
        self._loaded: set[str] = set()

    def without_stacks(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """What is left for the model's own loader. A stack that no layer takes whole is left as its experts."""
        for name, tensor in weights:
            if not stacks.is_stack(name):
                yield name, tensor
            elif not self._load(name, tensor):
                members = stacks.members(name, len(tensor))
                yield from zip(members, tensor.flatten(0, 1).chunk(len(members)), strict=True)

    def _load(self, name: str, stack: Tensor) -> bool:
        module, _, kind = name.rpartition(".")
        path, layer = self._layers.get(module, ("", None))
        if layer is None or not _takes_whole(layer, len(stack)):
            return False
        target, projections = _LOADS[kind]
        for projection, part in zip(projections, stack.chunk(len(projections), 1), strict=True):
            parameter = getattr(layer, target)
            parameter.weight_loader(parameter, part, target, shard_id=projection, expert_id=0)
        self._loaded.add(f"{path}.{target}")
        return True

    def is_news(self, record: logging.LogRecord) -> bool:
        """vLLM warns of the parameters that the model's own loader did not fill. The stacks' are taken off the list."""
        if not str(record.msg).startswith("Following weights were not loaded") or not isinstance(record.args, tuple):
            return True
        listed: Any = record.args[0]
        missing = listed - self._loaded
        record.args = (missing,)
        return bool(missing)


def _takes_whole(layer: Any, count: int) -> bool:
    """Whether the layer has just these experts, in their order, as plain gated matrices."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    has_all = not layer.use_ep and layer.local_num_experts == count
    is_plain = isinstance(layer.quant_method, UnquantizedFusedMoEMethod) and layer.moe_config.is_act_and_mul
    return bool(has_all and is_plain)
