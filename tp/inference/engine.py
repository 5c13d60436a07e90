"""One rank's part of a vLLM engine: starting it, its memory, and its weights."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tp.config.vllm_kwargs import merged
from tp.device import vllm as platform
from tp.device import vllm_routes, world
from tp.device.colocation import Colocation
from tp.errors import JobError
from tp.extend.family import ModelShape
from tp.inference.config import GenerationConfig
from tp.inference.weight_update import update_weights
from tp.models.adapters import Adapter, adaptable
from tp.plan.choice import resolve_auto
from tp.trainer.stored import write_adapter

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # what vLLM's kernels come in
Weights = Literal["policy", "base"] | Path
"""Under LoRA, a request may take the model with no adapter, or with the one in a peft folder that never changes."""


class WeightSource(Protocol):
    """Where weights come from."""

    @property
    def updates(self) -> int: ...

    def weights(self, base: bool = False) -> Iterator[tuple[str, Tensor]]: ...


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    model: Path
    tokenizer: Path | None
    shape: ModelShape
    generation: GenerationConfig
    length: int
    device: torch.device
    dtype: torch.dtype
    adapter: Adapter | None = None
    adapters_are_files: bool = False
    """Whether every request names a folder or the base, so that the policy has no adapter to give."""
    returns_routes: bool = False
    """Whether each response comes with the experts that its tokens took."""


class Engine:
    """Start it before the trainer: vLLM insists on finding its whole share of a GPU free."""

    def __init__(self, setup: EngineSetup, colocation: Colocation) -> None:
        self._setup = setup
        self.returns_routes = setup.returns_routes
        self._colocation = colocation
        settings = resolve_auto(setup.generation.vllm_cfg)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        ranks, share = settings.tensor_parallel_size, settings.gpu_memory_utilization
        options = platform.engine_options(
            setup.device.type, setup.model, setup.shape, setup.length, ranks=ranks, share=share
        )
        options.setdefault("enforce_eager", settings.enforce_eager)
        for name, value in settings.engine_options().items():
            options[name] = min(value, options.get(name, value)) if name == "max_num_seqs" else value
        options["load_format"] = "dummy"  # all weights come from the trainer, so a resumed run has no stale ones
        if setup.returns_routes:
            options |= vllm_routes.engine_options(setup.device.type)
        if setup.adapter:
            rank = max(setup.adapter.rank, options.get("max_lora_rank", 0))
            options |= {"enable_lora": True, "max_lora_rank": min(n for n in _LORA_RANKS if n >= rank)}
            if setup.shape.experts:  # vLLM would also wrap the experts and the router
                options["lora_target_modules"] = list(adaptable(setup.shape))
        from vllm import LLM

        colocation.take(self, self._sleep)
        self._llm = LLM(
            str(setup.model),
            tokenizer=str(setup.tokenizer or setup.model),
            skip_tokenizer_init=setup.tokenizer is None,
            dtype=setup.dtype,
            distributed_executor_backend="external_launcher",
            enable_sleep_mode=setup.device.type == "cuda",
            generation_config="vllm",  # the model's own would add its top_k and penalties
            logprobs_mode="raw_logprobs",
            seed=0,
            **merged(options, setup.generation.vllm_kwargs),
        )
        self._llm.apply_model(self._temper)
        self.core = self._llm.llm_engine
        if setup.returns_routes:
            vllm_routes.start(setup.device.type, self.core)
        self._loras: dict[Weights, Any] = {"policy": None, "base": None}
        self._lora_ids = count(1)
        self._version: int | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="tp-adapter-")

    def ready(self, policy: WeightSource) -> None:
        """Wakes the engine with the policy's current weights and an empty prefix cache. It must have no request."""
        woke = self._colocation.take(self, self._sleep)
        if woke:
            self._llm.wake_up(tags=["weights"])
        adapter = self._setup.adapter
        if self._version is None or (not adapter and self._version != policy.updates):
            update_weights(self._llm, policy.weights(base=True))
        if adapter and self._version != policy.updates and not self._setup.adapters_are_files:
            self._swap_adapter(policy, adapter)
        self._version = policy.updates
        if woke:
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            self._llm.wake_up()  # the KV cache comes last, when the gathered weights are freed
        # Also with unchanged weights: what is cached decides the last bits, and a resumed run must repeat them.
        if not self._llm.reset_prefix_cache():
            raise JobError("vLLM kept its prefix cache, which holds the old weights' values; please report this")

    def lora(self, weights: Weights) -> Any:
        """What a request passes to use them. vLLM loads an adapter when it needs it, and drops the stalest."""
        if weights not in self._loras:
            self._loras[weights] = self._lora_request(Path(weights))
        return self._loras[weights]

    def close(self) -> None:
        self._scratch.cleanup()

    def _sleep(self) -> None:
        if self._setup.adapter:
            self._llm.sleep(level=1)  # the model under an adapter never changes, so it waits on the host
        else:
            self._llm.sleep(level=2)
            self._version = None

    def _swap_adapter(self, policy: WeightSource, adapter: Adapter) -> None:
        if old := self._loras["policy"]:
            self.core.remove_lora(old.lora_int_id)
        folder = Path(self._scratch.name)
        write_adapter(folder, adapter, dict(policy.weights()), str(self._setup.model))
        self._loras["policy"] = self._lora_request(folder)
        self.core.add_lora(self._loras["policy"])

    def _lora_request(self, folder: Path) -> Any:
        from vllm.lora.request import LoRARequest

        number = next(self._lora_ids)
        return LoRARequest(f"adapter-{number}", number, str(folder))  # the name is part of the prefix cache's key

    def _temper(self, model: torch.nn.Module) -> None:
        """The policy is the distribution after temperature and before top-p and top-k, and vLLM reports log-probs
        only before both or after both. So temperature goes into the logits, which it then takes for raw.
        """
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.scale /= self._setup.generation.temperature


def peers(size: int) -> range:
    """The ranks that make up this rank's engine."""
    first = world.rank() // size * size
    return range(first, first + size)
