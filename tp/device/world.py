"""The job's ranks: how they start, and how they pass Python objects to each other.

Objects travel over gloo, on a GPU too. So a rank that is early waits here, not in an NCCL call that would time out.
"""

import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tp.cluster import toolchain
from tp.device.products import prefer_onednn
from tp.errors import JobError

_T = TypeVar("_T")
PATIENCE = timedelta(days=7)  # finding a hung rank is the launcher's job
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01


@dataclass(frozen=True)
class Own:
    """A world of some of the job's ranks."""

    store: dist.Store
    rank: int
    size: int


def device(kind: str) -> torch.device:
    """This rank's, which becomes torch's current one."""
    if kind != "cuda":
        return torch.device(kind)
    if not torch.cuda.is_available() and not (driver := toolchain.driver(torch.version.cuda)).met:
        raise JobError(f"torch cannot use the GPUs here: {driver.detail}")
    index = int(os.environ["LOCAL_RANK"])
    if index >= torch.cuda.device_count():
        raise JobError(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs here, and this rank needs GPU "
            f"{index}; install a CUDA build of torch that suits the driver, or choose a cpu profile"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def start(kind: str, own: Own | None = None) -> torch.device:
    """Joins the other ranks, as the usual torch.distributed variables say. Calling it again changes nothing."""
    chosen = device(kind)
    if kind == "cpu":
        prefer_onednn()
        # vLLM and Megatron would compile a few functions, which takes a C++ compiler and many seconds.
        torch._dynamo.config.disable = True
    else:
        toolchain.require_compiler()
    if not dist.is_initialized():
        meeting: dict[str, Any] = {"store": own.store, "rank": own.rank, "world_size": own.size} if own else {}
        if own:
            os.environ.update(RANK=str(own.rank), WORLD_SIZE=str(own.size))  # vLLM reads them
        gpu = kind == "cuda"
        dist.init_process_group("nccl" if gpu else "gloo", timeout=None if gpu else PATIENCE, **meeting)
        everyone()
    return chosen


def precision(setting: str, device: torch.device) -> torch.dtype:
    half = setting == "bfloat16" or (setting == "auto" and device.type != "cpu")
    return torch.bfloat16 if half else torch.float32


def rank() -> int:
    return dist.get_rank()


def size() -> int:
    return dist.get_world_size()


def simulated() -> bool:
    """Whether the other ranks are only pretended, as on the meta device. They then have no data and send nothing."""
    return dist.is_initialized() and dist.get_backend() == "fake"


def barrier() -> None:
    dist.barrier(everyone())


def await_others(beat: Callable[[], None], group: Any = None) -> None:
    """A barrier for a wait that may be long. This rank shows signs of life, so it is not taken for hung."""
    if size() == 1 or simulated():
        return
    work = dist.barrier(group or everyone(), async_op=True)
    pause = _FIRST_PAUSE
    while not work.is_completed():
        beat()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    work.wait()


def gather(value: _T, group: Any = None) -> list[_T]:
    """Every rank's value, on every rank. A thread that writes a checkpoint gives its own ``group``."""
    if simulated():
        return [value if other == rank() else type(value)() for other in range(size())]
    if size() == 1:
        return [value]
    box = [_collect(value, group)]
    dist.broadcast_object_list(box, 0, group or everyone())
    return [pickle.loads(message) for message in box[0]]


def anyone(condition: bool) -> bool:
    """Whether it holds on any rank."""
    return any(gather(condition))


def _collect(value: object, group: Any = None) -> list[bytes]:
    """All ranks' values on the first, pickled. They go up a binary tree, where gloo's all-gather goes round a ring."""
    messages = [pickle.dumps(value)]
    distance = 1
    while distance < size():
        if rank() % (2 * distance):
            send(messages, rank() - distance, group)
            return []
        if rank() + distance < size():
            messages += receive(rank() + distance, group)
        distance *= 2
    return messages


def exchange(outgoing: Mapping[int, _T]) -> dict[int, _T]:
    """Sends a value to each of some ranks, and returns what came, by sender. No rank sees more than its own.

    An object that goes to several ranks is pickled once.
    """
    own = {rank(): outgoing[rank()]} if rank() in outgoing else {}
    if size() == 1 or simulated():
        return own
    leaving = {to: value for to, value in outgoing.items() if to != rank()}
    distinct = {id(value): value for value in leaving.values()}
    pickled = {key: pickle.dumps(value) for key, value in distinct.items()}
    messages = [pickled[id(leaving[to])] if to in leaving else b"" for to in range(size())]
    sent = [len(message) for message in messages]
    incoming_lengths = torch.empty(size(), dtype=torch.long)
    dist.all_to_all_single(incoming_lengths, torch.tensor(sent), group=everyone())
    lengths = incoming_lengths.tolist()
    received = torch.empty(sum(lengths), dtype=torch.uint8)
    buffer = torch.frombuffer(bytearray().join([*messages, b"\0"]), dtype=torch.uint8)
    dist.all_to_all_single(received, buffer[:-1], lengths, sent, everyone())  # frombuffer refuses to be empty
    incoming = {
        sender: pickle.loads(part.numpy().data) for sender, part in enumerate(received.split(lengths)) if len(part)
    }
    return incoming | own


def to_first(value: _T) -> list[_T]:
    """Every rank's value, on the first rank. The others get an empty list."""
    if size() == 1 or simulated():
        return [value]
    return [pickle.loads(message) for message in _collect(value)]


def from_first(value: _T, count: int) -> _T:
    """The value of the first in this rank's run of ``count`` ranks. The other runs take no part.

    All ranks make the first call with each count.
    """
    if count == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, rank() // count * count, _runs(count))
    return box[0]


def send(value: object, to: int, group: Any = None) -> None:
    """Returns when that rank has called `receive`."""
    dist.send_object_list([value], to, group or everyone())


def receive(sender: int, group: Any = None) -> Any:
    box = [None]
    dist.recv_object_list(box, sender, group or everyone())
    return box[0]


def means(values: Mapping[str, Iterable[float]]) -> dict[str, float]:
    """The mean of each name's values over all ranks. A name with no values is left out."""
    return ratios({name: (sum(numbers := list(some)), len(numbers)) for name, some in values.items()})


def ratios(fractions: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """As `means`, from each name's sum and count."""
    return {name: total / count for name, (total, count) in totals(fractions).items() if count}


def totals(fractions: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Each name's sum and count, added up over all ranks."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for theirs in gather(dict(fractions)):
        for name, (total, count) in theirs.items():
            sums[name] += total
            counts[name] += count
    return {name: (sums[name], count) for name, count in counts.items()}


@cache
def _runs(count: int) -> Any:
    return dist.new_subgroups(count, backend="gloo", timeout=PATIENCE)[0]


@cache
def everyone() -> Any:
    """The gloo group of all ranks."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)


@cache
def writers() -> Any:
    """Another such group, for a thread that writes a checkpoint."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)
