"""One of the trainer's models on this rank: its weights, its optimizer if it is trained, and its passes."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tp.device import attention, megatron, world
from tp.device.clock import Clock
from tp.device.kernels import to_device
from tp.extend.family import ModelShape
from tp.models.layout import Layout
from tp.models.shards import weight_map
from tp.plan.flops import Flops
from tp.trainer.balancing import BatchBalancer, ReplicaBatch
from tp.trainer.batch import Batch, ValueBatch
from tp.trainer.config import PolicyConfig
from tp.trainer.expert_load import ExpertLoad
from tp.trainer.logprobs import TopK
from tp.trainer.lora import dropping
from tp.trainer.model import Model
from tp.trainer.optimizer import Optimizer
from tp.trainer.packing import Pack, pack
from tp.trainer.parameters import Parameters
from tp.trainer.stored import Stored


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    config: PolicyConfig
    """With no ``auto`` left. For another model than the policy, see `PolicyConfig.for_other_model`."""
    shape: ModelShape
    weights: Stored
    trained: bool
    temperature: float = 1.0
    has_fewer_ids: bool = False
    """Than the policy, as its embedding has less padding. It reads an id of that padding as its own last."""


class LoadedModel:
    """Megatron's process groups must exist."""

    def __init__(self, setup: ModelSetup, layout: Layout, device: torch.device, clock: Clock, seed: int) -> None:
        self.setup = setup
        self.device = device
        self._clock = clock
        config, shape = setup.config, setup.shape
        with megatron.placed(device):
            self.module = Model(shape, layout, world.precision(config.precision, device), config.megatron_cfg)
        self.base = Parameters(self.module, shape, layout, weight_map(shape))
        self.base.load(setup.weights, clock.beat)
        self.adapter = config.lora_cfg.adapter(shape)
        self.trained = self.base.adapt(self.adapter, seed) if self.adapter else self.base
        """The adapter's parameters, or else the model's own."""
        self.optimizer = self._start_optimizer() if setup.trained else None
        if not setup.trained:
            self.module.requires_grad_(False)
        self.learning_rate = config.optimizer.kwargs.lr
        self.updates = 0
        self.loss_asks_for_statistics = False
        self._seed = seed
        self.balancer = BatchBalancer(
            replicas=[layout.replica_ranks(number) for number in range(layout.dp)],
            budget=config.sequence_packing.train_mb_tokens,
            stages=layout.pp,
            share=shape.branch_tokens is not None,
            branch_tokens=shape.branch_tokens or 0,
        )
        self._flops = Flops.of(shape, self.adapter)
        token_sharers = layout.tp if self.module.config.sequence_parallel else 1
        self._row_multiple = math.lcm(attention.granularity(device), token_sharers * layout.cp)
        self._stretch = parallel_state.get_context_parallel_rank(), layout.cp

    def run(
        self,
        replica_batch: ReplicaBatch,
        reduce: Callable[[Any], Tensor],
        train: bool,
        top_k: TopK | None = None,
        load: ExpertLoad | None = None,
    ) -> None:
        """``reduce`` turns each `Batch` or `ValueBatch` into the number that is differentiated.

        With ``top_k`` it gets the ids and their log-probs instead. The routers note their choices in ``load``.
        """
        setup = self.setup

        def forward(micro_batches: Iterator[Any], module: Any) -> tuple[Any, Callable[[Any], Any]]:
            self._clock.beat()
            row = pack(next(micro_batches), self._row_multiple, self.device, *self._stretch)
            if setup.has_fewer_ids:
                last = setup.shape.vocab - 1
                row = replace(row, ids=row.ids.clamp(max=last), targets=row.targets.clamp(max=last))
            if train and is_reporting_rank():
                self._clock.count("flops", self._flops.total(len(row.ids) - row.filler, len(row.targets), row.pairs))
            output = module(row, setup.temperature, setup.config.logprob_chunk_size, top_k, load)

            def finish(output: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, None]:
                if row.samples:
                    total = reduce(output if top_k else self._batch(output, row))
                else:  # it still goes backward, because the other ranks wait for it
                    total = output[0].float().sum()
                return total, torch.zeros((), dtype=torch.int), None

            return output, finish

        model = self.optimizer.model if self.optimizer else self.module
        if train:
            assert self.optimizer
            self.optimizer.zero_grad()
        dropout = dropping(self.module, setup.config.lora_cfg.dropout, self._seed, self.updates)
        with torch.set_grad_enabled(train), dropout if train else nullcontext():
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(replica_batch.micro_batches),
                model=model,
                num_microbatches=len(replica_batch.micro_batches),
                seq_length=1,  # unused: stages tell each other every micro-batch's length
                micro_batch_size=1,
                forward_only=not train,
            )
        megatron.forget_micro_batch(model)

    def _batch(self, output: tuple[Tensor, ...], row: Pack) -> Batch | ValueBatch:
        lengths = to_device([sample.targets for sample in row.samples], self.device)
        if self.setup.shape.head == "scalar":
            return ValueBatch(output[0], lengths, row.samples)
        logprobs, entropy = output
        candidates = logprobs[:, 1:] if logprobs.shape[1] > 1 else None
        return Batch(logprobs[:, 0], entropy, lengths, row.samples, candidates)

    def _start_optimizer(self) -> Optimizer:
        optimizer = Optimizer(self.module, self.trained, self.setup.config, self.device, self._clock.beat)
        if self.module.config.bf16 and not self.adapter:
            optimizer.refine_masters(self.setup.weights)
        return optimizer


def is_reporting_rank() -> bool:
    """Whether this is the one rank of its replica whose losses and log-probs count."""
    return bool(parallel_state.is_pipeline_last_stage() and parallel_state.get_tensor_and_context_parallel_rank() == 0)
