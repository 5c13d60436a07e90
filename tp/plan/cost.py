"""A rough time for a step, which serves only to rank layouts. The rates are round figures for a node of H100s."""

from math import ceil, log2

from tp.models.layout import Layout
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel
from tp.plan.parameters import Stage

_FLOPS = 400e12
_HBM, _NVLINK, _NETWORK, _HOST = 3e12, 250e9, 40e9, 10e9  # bytes a second, for each GPU
_LAYER = 1e-3  # Python and kernel launches, for one micro-batch
_COLLECTIVE, _SCHEDULING = 15e-6, 30e-6  # in a step of decoding: one all-reduce, and one sequence
_FILLED = 0.5  # of the longest length, for the usual sequence
_DOUBT = 1.04  # for each doubling of a parallel size: with so rough a model, the simpler layout should win a near tie


def training_seconds(memory_model: MemoryModel, choice: Choice, layout: Layout, stages: list[Stage]) -> float:
    work = memory_model.work
    counts = memory_model.counts
    model = memory_model.work.shape
    sequence = work.together * work.length * _FILLED
    total = ceil(work.samples / work.together / layout.dp) * sequence
    batches = max(1, min(max(ceil(total / memory_model.tokens(choice, layout)), layout.pp), round(total / sequence)))
    table = model.vocab * model.hidden
    experts = model.experts
    unused = counts.experts * (1 - experts.active / experts.count * experts.crowding(layout.ep)) if experts else 0
    active = (counts.parameters - unused - table * (2 - model.tied)) / model.layers
    if model.attention:
        active += model.attention.query_width * work.length * _FILLED
    traffic = 4 * model.hidden * (layout.tp - 1) / layout.tp / _link(memory_model, layout.tp)
    if experts:
        routed = experts.active * experts.crowding(layout.ep) * model.hidden / layout.tp
        traffic += 2 * routed * (layout.ep - 1) / layout.ep / _link(memory_model, layout.ep)
    passes = 2 + choice.recompute + (not work.adapter) + work.reference
    layer = passes * 2 * active / layout.tp / _FLOPS + (2 + choice.recompute) * traffic * memory_model.width

    def micro_batch(stage: Stage) -> float:
        logits = 10 * table / layout.tp / _FLOPS if stage.number == layout.pp - 1 else 0
        weights = (3 * memory_model.width * stage.model.total + 10 * stage.trained.total) / _HBM
        return total / batches * (stage.layers * layer + logits) + stage.layers * _LAYER + weights

    def reduction(held: int, ranks: int) -> float:
        return held * (4 + memory_model.width) * (ranks - 1) / ranks / _link(memory_model, layout.tp * layout.dp)

    trained = stages[0].trained
    seconds = (batches + layout.pp - 1) * max(map(micro_batch, stages))
    seconds += reduction(trained.dense, layout.dp) + reduction(trained.experts, layout.dp * layout.tp // layout.ep)
    return float(seconds * _DOUBT ** log2(layout.tp * layout.pp))


def sampling_seconds(memory_model: MemoryModel, choice: Choice, offloaded: float) -> float:
    """Decoding reads the weights once for each token, and sequences that the cache cannot hold wait their turn."""
    work, size = memory_model.work, choice.vllm_tp
    sequences = max(1, work.samples * size / memory_model.hardware.engines)
    cache = memory_model.sequence_cache(choice) * _FILLED
    running = min(sequences, memory_model.kv_cache(choice) / cache)
    step = (memory_model.vllm_weights(choice) + running * cache) / _HBM + running * _SCHEDULING
    if size > 1:
        step += 2 * work.shape.layers * _COLLECTIVE * _NVLINK / _link(memory_model, size)
    steps = (work.new_tokens or 0) * _FILLED * sequences / running
    return float((steps * step + 2 * offloaded / _HOST) * _DOUBT ** log2(size))


def _link(memory_model: MemoryModel, ranks: int) -> float:
    return _NVLINK if ranks <= memory_model.hardware.per_node else _NETWORK
