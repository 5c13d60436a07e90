"""The third device: one rank of a job of any size, on tensors that hold no data and with peers that do not exist.

The trainer takes the GPU's path here, with `stand_ins` for the kernels. A `Recorder` notes its memory, its collectives
and its waits for the device.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tp.device import world
from tp.device.stand_ins import inside_kernel
from tp.plan.collective import Collective

_aten = torch.ops.aten
_IN_PLACE_WITHOUT_META_KERNEL = (_aten._fused_adamw_.default, _aten._fused_adam_.default)


def start(rank: int, size: int) -> torch.device:
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    dist.all_gather_object = _gather_objects  # Megatron compares the ranks' groups of parameters
    dist.batch_isend_irecv = _one_by_one  # it would ask for a backend that knows this device
    torch._dynamo.config.disable = True  # Megatron would compile a few functions
    return torch.device("meta")


def announce(between_stages: Sequence[int]) -> None:
    """The shape of the next micro-batches' activations, which a real neighbour in the pipeline would send."""
    P2PCommunicator._communicate_shapes = lambda *_: (list(between_stages), list(between_stages))


def _gather_objects(object_list: Any, obj: Any, group: Any = None) -> None:
    object_list[:] = world.gather(obj)


def _one_by_one(p2p_op_list: list[Any]) -> list[Any]:
    return [call.op(call.tensor, call.peer, call.group) for call in p2p_op_list]


def _waits_for_the_device(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Reading a number does, and so does a blocking copy from the host. Any other read fails on this device.

    ``torch.tensor(values, device=...)`` does too, but for this device it dispatches nothing.
    """
    if operation is _aten._local_scalar_dense.default:
        return bool(args[0].is_meta)
    if operation is _aten._to_copy.default:
        return args[0].is_cpu and kwargs.get("device") == torch.device("meta") and not kwargs.get("non_blocking")
    if operation is _aten.copy_.default:
        return args[0].is_meta and args[1].is_cpu and not any(args[2:])
    return False


class Recorder(TorchDispatchMode):
    """While it is entered, it counts the bytes of meta tensors and takes the place of the network."""

    def __init__(self) -> None:
        super().__init__()
        self.held = 0
        self.peak = 0
        self.collectives: list[Collective] = []
        self.host_syncs = 0
        """How often the host would have waited for a GPU to finish its queue."""
        self._storages: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "c10d":
            return self._communicate(operation, args)
        self.host_syncs += _waits_for_the_device(operation, args, kwargs or {})
        if operation is _aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0  # a loss or a norm; the trainer asks only whether it is finite
        if operation in _IN_PLACE_WITHOUT_META_KERNEL:
            return None
        outside = not inside_kernel.get()
        if outside:
            self.peak = max(self.peak, self.held)  # with the results of a kernel that has just ended
        result = operation(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else (result,)
        for tensor in outputs:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._follow(tensor.untyped_storage())
        if outside:
            self.peak = max(self.peak, self.held)
        return result

    def _follow(self, storage: Any) -> None:
        key = storage._cdata
        size = storage.nbytes()
        if key in self._storages:
            return

        def freed(_: Any) -> None:
            if not inside_kernel.get():
                self.peak = max(self.peak, self.held)
            self.held -= size
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, freed)
        self.held += size

    def _communicate(self, operation: Any, args: Any) -> Any:
        named = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False))
        group = dist.ProcessGroup.unbox(named["process_group"])
        members = tuple(dist.get_process_group_ranks(group))
        peers = [members[named[name]] for name in ("dst", "src", "root_rank") if name in named]
        tensors = tuple((str(one.dtype), one.numel()) for one in tree_leaves(args) if isinstance(one, Tensor))
        if len(members) > 1:
            name = operation.overloadpacket.__name__
            self.collectives.append(Collective(group.group_name, members, name, tensors, *peers))
        work = FakeWork().boxed()
        return (args[0], work) if len(operation._schema.returns) > 1 else work
