"""What the trainer really allocates on a rank, beside what the planner predicts for that rank."""

import random
from dataclasses import replace
from itertools import accumulate

import torch

from tests.support.parity import WEIGHTED, mine, start_trainer
from tp.models.shapes import read_shape
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel
from tp.plan.parameters import ParameterCount
from tp.plan.workload import Hardware
from tp.trainer.batch import Sample

RESIDENT = ("weights", "gradients", "optimizer", "reference")


def compare(folder, length=256, rows=8, reference=False, device="cpu", **settings):
    """Each part's predicted and measured bytes. ``passing`` is the allocator's peak in a step, above its start."""
    from megatron.core import parallel_state

    from tp.device import world

    trainer = start_trainer(folder, device, setup={"reference": reference}, **settings)
    shape, draw = read_shape(folder), random.Random(0)
    # The last token of a sequence is only predicted, and never read.
    ids = [[draw.randrange(shape.vocab) for _ in range(length + 1)] for _ in range(rows)]
    groups = [[Sample(one, [False] + [True] * length, {"weight": 1.0})] for one in ids]
    peak = _peak if device == "cpu" else _peak_on_gpu
    measured = {"passing": peak(lambda: trainer.step(mine(groups), WEIGHTED))} | _resident(trainer)

    policy = trainer._setup.policy.model_copy(update={"max_total_sequence_length": length})
    work = replace(policy.workload(shape), samples=rows, reference=reference)
    hardware = Hardware(device=device, devices=world.size(), per_node=world.size(), memory=None)
    memory_model, choice = MemoryModel(work, hardware, ParameterCount(shape, work.adapter)), Choice(**work.pins)
    layout = work.layout(choice, world.size())
    stage = memory_model.counts.stage(layout, parallel_state.get_pipeline_model_parallel_rank())
    predicted = memory_model.held(choice, layout, stage) | {
        "passing": sum(memory_model.passing(choice, layout, stage).values())
    }
    return {part: (predicted[part], size) for part, size in measured.items()}


def _resident(trainer):
    seen = set()

    def size(tensors):
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        fresh = sum(size for address, size in storages.items() if address not in seen)
        seen.update(storages)
        return fresh

    parameters = list(trainer._policy.module.parameters())
    states = [item for part in trainer._policy.optimizer._parts for item in part.optimizer.state.items()]
    return {
        "weights": size(parameters),
        "gradients": size(parameter.main_grad for parameter in parameters if parameter.requires_grad),
        "optimizer": size(tensor for master, state in states for tensor in (master, *state.values())),
        "reference": size(trainer._models["reference"].module.parameters() if "reference" in trainer._models else ()),
    }


def _peak_on_gpu(action):
    action()  # compiling tries its kernels on tensors of their own
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _peak(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        action()
    blocks, changes = {}, []
    for event in sorted(_allocations(profile.profiler.kineto_results.experimental_event_tree())):
        _, address, size = event
        if size > 0:
            blocks[address] = event
        elif address in blocks:  # the profiler misses a free on gloo's threads, so only whole lifetimes count
            changes += [blocks.pop(address), event]
    return max(accumulate(size for _, _, size in sorted(changes)))


def _allocations(events):
    for event in events:
        if event.tag == torch._C._profiler._EventType.Allocation:
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from _allocations(event.children)
