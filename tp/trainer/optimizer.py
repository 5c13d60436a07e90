"""Megatron's DDP and distributed Adam, and their state as a Megatron distributed checkpoint.

The checkpoint holds ``weight.NAME``, ``exp_avg.NAME`` and ``exp_avg_sq.NAME`` in float32 for each trained tensor,
under its Hugging Face name and without padding. So it fits every layout. Each rank writes just the part that it
owns, where Megatron's own reshardable format would first gather a replica's whole state on one host.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from tp.device import megatron, world
from tp.models.shards import Piece, matrix
from tp.trainer.config import PolicyConfig
from tp.trainer.parameters import Parameters, Shard, region
from tp.trainer.stored import Stored

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self, model: Any, trained: Parameters, policy: PolicyConfig, device: torch.device, beat: Callable[[], None]
    ) -> None:
        adam, config = policy.optimizer.kwargs, model.config
        self._trained = trained
        self._device = device
        self._beat = beat
        spread = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=True
        )
        options = OptimizerConfig(
            lr=adam.lr,
            weight_decay=adam.weight_decay,
            adam_beta1=adam.betas[0],
            adam_beta2=adam.betas[1],
            adam_eps=adam.eps,
            clip_grad=policy.max_grad_norm or 0.0,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        with megatron.placed(device):
            self.model = DistributedDataParallel(config, spread, model)
            self._chain = get_megatron_optimizer(options, [self.model], use_gloo_process_groups=False)
        config.no_sync_func, config.finalize_model_grads_func = self.model.no_sync, self._finalize
        # Dense weights and experts have an optimizer each. That of a rank which owns nothing is a stub.
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["fused"] = True
                for master in group["params"]:
                    moments = {name: torch.zeros_like(master) for name in _MOMENTS}
                    part.optimizer.state[master] = {"step": torch.zeros((), device=device), **moments}
        self._offloaded: list[tuple[Tensor, Tensor]] = []

    def zero_grad(self) -> None:
        self.model.zero_grad_buffer()
        self._chain.zero_grad()

    def step(self, rate: float) -> float:
        """Returns the gradient's norm before clipping."""
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = rate
        with megatron.placed(self._device):
            return float(self._chain.step()[1])

    def release(self, state_too: bool) -> None:
        """Frees the gradients' memory and, if asked, moves the moments and the master weights to the host."""
        self._chain.zero_grad()
        self.model.offload_grad_buffers(empty_cache=False)
        if state_too:
            for _, _, tensors in self._owned():
                # In float32 the master weights are the model's own, which the sampler is about to read.
                for name in (*_MOMENTS, *(["weight"] if self.model.config.bf16 else [])):
                    self._offloaded.append((tensors[name], tensors[name].to("cpu", copy=True)))
                    tensors[name].untyped_storage().resize_(0)

    def reclaim(self) -> None:
        self.model.restore_grad_buffers()
        while self._offloaded:
            tensor, saved = self._offloaded.pop()
            tensor.untyped_storage().resize_(saved.nbytes)
            tensor.copy_(saved)

    @torch.no_grad()
    def refine_masters(self, stored: Stored) -> None:
        """Master weights start as copies of the bfloat16 ones, which drops the bits of a float32 source."""
        for _, pieces, tensors in self._owned():
            for piece in pieces:
                target = region(tensors["weight"], piece)
                rows = stored.read(piece.source.name, piece.index[:1])
                target.copy_(rows.reshape(len(rows), -1)[:, piece.index[1]])
                self._beat()
        world.await_others(self._beat)

    @torch.no_grad()
    def finish_loading(self, updates: int) -> None:
        """Once a checkpoint has been read into the tensors of `sharded`."""
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(updates)
            part._copy_main_params_to_model_params()
        self.model.start_param_sync(force_sync=True)

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        finalize_model_grads(args[0], None, **kwargs)  # the loss is divided already
        ranks = parallel_state.get_tensor_model_parallel_group()
        parameters = [vars(shard.parameter) for shard in self._trained.shards]
        partial = [parameter["main_grad"] for parameter in parameters if parameter.get("partial_gradient")]
        if partial and ranks.size() > 1:
            total = torch.cat([gradient.view(-1) for gradient in partial])
            dist.all_reduce(total, group=ranks)
            for gradient, summed in zip(partial, total.split([one.numel() for one in partial]), strict=True):
                gradient.view(-1).copy_(summed)

    def _owned(self) -> Iterator[tuple[Shard, list[Piece], dict[str, Tensor]]]:
        """For each parameter, the pieces whose state this rank keeps, and that state laid flat."""
        for part in self._parts:
            for shard in self._trained.shards:
                if shard.parameter in part.model_param_gbuf_map:
                    span = part._get_model_param_range_map(shard.parameter)["param"]
                    state = part._get_main_param_and_optimizer_states(shard.parameter)
                    pieces = [cut for piece in shard.pieces for cut in piece.within(span.start, span.end)]
                    tensors = {"weight": state["param"].detach(), **{name: state[name] for name in _MOMENTS}}
                    yield shard, pieces, tensors

    def sharded(self, prefix: str, copy: bool) -> list[Any]:
        """This rank's part of the checkpoint. With ``copy`` it is on the host, and no later step changes it."""
        sharded = []
        for shard, pieces, tensors in self._owned():
            for piece in pieces:
                for kind, flat in tensors.items():
                    data = region(flat, piece).to("cpu", copy=True) if copy else region(flat, piece)
                    tensor = dist_checkpointing.ShardedTensor(
                        key=f"{prefix}{kind}.{piece.source.name}",
                        data=data,
                        dtype=data.dtype,
                        local_shape=tuple(data.shape),
                        global_shape=matrix(piece.source),
                        global_offset=(piece.rows.start, piece.columns.start),
                        axis_fragmentations=None,
                        replica_id=int(shard.copy),
                    )
                    sharded.append(tensor)
        return sharded
