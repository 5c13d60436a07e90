"""A rough time for a step, by which layouts are ranked. Every GPU counts as an H100, and every row as half full."""

from math import ceil, log2

from tp.extend.blocks import Attention
from tp.models.layout import Layout
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel
from tp.plan.parameters import Stage
from tp.plan.rates import H100, Rates

_FILLED = 0.5  # of the longest length, for the usual sequence
_WIDTHS_EXCHANGED = 2.5  # under CP, in widths of the queries: those, the outputs, and the narrower keys and values
_DOUBT = 1.04  # for each doubling of a parallel size: with so rough a model, the simpler layout should win a near tie


def training_seconds(memory_model: MemoryModel, choice: Choice, layout: Layout, stages: list[Stage]) -> float:
    usual = memory_model.work.length * _FILLED
    seconds = update_seconds(memory_model, choice, layout, stages, H100, computed=usual, context=usual)
    return float(seconds * _DOUBT ** log2(layout.tp * layout.pp * layout.cp))


def update_seconds(
    memory_model: MemoryModel,
    choice: Choice,
    layout: Layout,
    stages: list[Stage],
    rates: Rates,
    *,
    computed: float,
    context: float,
) -> float:
    """Of the policy and its reference. A sample has ``context`` tokens, and ``computed`` once prompts are shared."""
    work = memory_model.work
    counts = memory_model.counts
    model = memory_model.work.shape
    sequence = work.together * computed
    total = ceil(work.samples / work.together / layout.dp) * sequence
    batches = max(1, min(max(ceil(total / memory_model.tokens(choice, layout)), layout.pp), round(total / sequence)))
    table = model.vocab * model.hidden
    experts = model.experts
    unused = counts.experts * (1 - experts.active / experts.count * experts.crowding(layout.ep)) if experts else 0
    active = (counts.parameters - unused - table * (2 - model.tied)) / model.layers
    for block in model.blocks(Attention):
        seen = min(context, 2 * (block.window or work.length))
        active += block.query_width * seen * model.block_counts[block] / model.layers
    traffic = 4 * model.hidden * (layout.tp - 1) / layout.tp / link(memory_model, rates, layout.tp)
    if layout.cp > 1:
        heads = _WIDTHS_EXCHANGED * (model.attention.query_width if model.attention else model.hidden) / layout.tp
        traffic += heads * (layout.cp - 1) / layout.cp / link(memory_model, rates, layout.tp * layout.cp)
    if experts:
        routed = experts.active * experts.crowding(layout.ep) * model.hidden / layout.tp
        traffic += 2 * routed * (layout.ep - 1) / layout.ep / link(memory_model, rates, layout.ep)
    passes = 2 + choice.recompute + (not work.adapter) + work.reference
    layer = passes * 2 * active / layout.tp / rates.flops + (2 + choice.recompute) * traffic * memory_model.width

    def micro_batch(stage: Stage) -> float:
        logits = 10 * table / layout.tp / rates.flops if stage.number == layout.pp - 1 else 0
        weights = (3 * memory_model.width * stage.model.total + 10 * stage.trained.total) / rates.memory
        return total / batches / layout.cp * (stage.layers * layer + logits) + stage.layers * rates.layer + weights

    def reduction(held: int, ranks: int) -> float:
        return held * (4 + memory_model.width) * (ranks - 1) / ranks / link(memory_model, rates, layout.stage_size)

    trained = stages[0].trained
    seconds = (batches + layout.pp - 1) * max(map(micro_batch, stages))
    seconds += reduction(trained.dense, layout.dp * layout.cp)
    seconds += reduction(trained.experts, layout.stage_size // layout.ep)
    return seconds


def sampling_seconds(memory_model: MemoryModel, choice: Choice, offloaded: float) -> float:
    """Decoding reads the weights once for each token, and sequences that the cache cannot hold wait their turn."""
    work, size = memory_model.work, choice.vllm_tp
    sequences = max(1, work.samples * size / memory_model.hardware.engines)
    cache = memory_model.sequence_cache(choice) * _FILLED
    running = min(sequences, memory_model.kv_cache(choice) / cache)
    step = (memory_model.vllm_weights(choice) + running * cache) / H100.memory + running * H100.scheduling
    if size > 1:
        step += 2 * work.shape.layers * H100.collective * H100.nvlink / link(memory_model, H100, size)
    steps = (work.new_tokens or 0) * _FILLED * sequences / running
    return float((steps * step + 2 * offloaded / H100.host) * _DOUBT ** log2(size))


def link(memory_model: MemoryModel, rates: Rates, ranks: int) -> float:
    return rates.nvlink if ranks <= memory_model.hardware.per_node else rates.network
