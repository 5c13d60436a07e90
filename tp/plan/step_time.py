"""The seconds of a step, for given lengths and a given device."""

from dataclasses import dataclass, replace

from tp.plan import cost
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel
from tp.plan.parameters import ParameterCount
from tp.plan.rates import Rates
from tp.plan.search import fullest_stages
from tp.runs.forecast import StepSize

_TAIL = 3.0
"""A rollout's longest response over its mean, unless the limit cuts it."""
_OPTIMIZER_BYTES = 28
"""That Adam reads and writes for a parameter."""


@dataclass(frozen=True)
class StepTime:
    sampling: float
    """With the weight update."""
    training: float
    overlaps: bool

    @property
    def seconds(self) -> float:
        return max(self.sampling, self.training) if self.overlaps else self.sampling + self.training


def step_time(planned: MemoryModel, choice: Choice, size: StepSize, rates: Rates) -> StepTime:
    """``planned`` gives the models and the hardware, and ``size`` the batch."""
    work = replace(planned.work, samples=size.samples, length=size.length, new_tokens=size.new_tokens)
    model = replace(planned, work=work)
    sampling = _sampling(model, choice, size, rates) if size.new_tokens else 0.0
    return StepTime(sampling, _training(model, choice, size, rates), size.overlaps)


def _training(model: MemoryModel, choice: Choice, size: StepSize, rates: Rates) -> float:
    work = model.work
    layout = work.layout(choice, model.hardware.devices)
    stages = fullest_stages(model, layout)
    computed = size.own_prompt_tokens + size.response_tokens
    context = size.prompt_tokens + size.response_tokens
    update = cost.update_seconds(model, choice, layout, stages, rates, computed=computed, context=context)
    passes = 2 + choice.recompute + (not work.adapter)
    one_pass = update / (passes + work.reference)
    total: float = size.epochs * passes + work.reference + (size.epochs > 1)  # later epochs need the old log-probs
    for other in work.others.values():
        share = ParameterCount(other.shape, None).parameters / model.counts.parameters
        total += share * (1 + other.trained * size.epochs * (3 + choice.recompute))
    optimizer = _OPTIMIZER_BYTES * model.trained_parameters / model.hardware.devices / rates.memory
    return total * one_pass + size.epochs * optimizer


def _sampling(model: MemoryModel, choice: Choice, size: StepSize, rates: Rates) -> float:
    """Of one engine. Each step of decoding reads the weights, however few sequences are left."""
    shape, ranks = model.work.shape, choice.vllm_tp
    sequences = max(1, size.samples * ranks / model.hardware.engines)
    usual_context = size.prompt_tokens + size.response_tokens / 2
    cache = model.sequence_cache(choice) * usual_context / size.length
    running = min(sequences, model.kv_cache(choice) / cache)
    decoding_steps = size.response_tokens * sequences / running
    longest = min(_TAIL * size.response_tokens, size.new_tokens or 0, size.length - size.prompt_tokens)
    if size.max_age:
        decoding_steps = max(decoding_steps, longest / (1 + size.max_age))
    else:
        decoding_steps += max(0, longest - size.response_tokens)
    link = cost.link(model, rates, ranks)
    collectives = 2 * rates.collective * rates.nvlink / link if ranks > 1 else 0
    each_step = model.vllm_weights(choice) / rates.memory + shape.layers * (rates.decoding_layer + collectives)
    active = sum(block.active_parameters * count for block, count in shape.block_counts.items())
    arithmetic = 2 * active / ranks / rates.flops
    head = 2 * shape.vocab * shape.hidden / ranks / rates.flops
    each_token = arithmetic + head + cache / rates.memory + rates.scheduling
    prompts = sequences * size.own_prompt_tokens * arithmetic
    weight_update = model.vllm_weights(choice) / rates.network
    offloading = 2 * 12 * model.trained_parameters / model.hardware.devices / rates.host * choice.offload
    decoding = decoding_steps * each_step + sequences * size.response_tokens * each_token
    return prompts + decoding + weight_update + offloading
