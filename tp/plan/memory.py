"""The memory of one rank in each phase of a step, in bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from tp.extend.block import StepSettings
from tp.extend.family import ModelShape
from tp.models.layout import Layout
from tp.plan.activations import Activations
from tp.plan.choice import Choice
from tp.plan.parameters import ParameterCount, Stage
from tp.plan.workload import GIB, Hardware, Workload

PARTS = (
    *("weights", "gradients", "optimizer", "reference", "activations", "logits"),
    *("vllm_weights", "kv_cache", "workspace", "runtime"),
)
BUCKET = 256 << 20
"""Bytes of weights in one broadcast to a rollout pool."""
ROW_MULTIPLE = 128
"""On a GPU a micro-batch is filled up to a multiple of this many tokens, FlexAttention's block."""
Parts = Mapping[str, float]

# Allowances, not measurements: the CUDA context with NCCL's buffers, and the CUDA graphs that vLLM keeps asleep.
_GPU_RUNTIME = 3 * GIB
_GPU_GRAPHS = 2 * GIB
_SMALL_TENSORS = 1.02  # indices, angles, and a number for each row of a norm
_CPU_RUNTIME = 0.8 * GIB
_CPU_CACHE = 1 << 30
_VLLM_TOKENS, _VLLM_SEQUENCES = 16384, 1024  # in one step of its scheduler, by default on these cards


def cpu_cache_bytes(shape: ModelShape, length: int) -> int:
    """The KV cache that vLLM is given on a CPU."""
    # vLLM gives every layer pages of one size, and makes a page as large as a recurrent layer's state.
    token = max(block.cache_per_token(1) for block in shape.block_counts)
    sequence = int(4 * shape.layers * (token * (length + 32) + 4 * _largest_state(shape, 1)))
    return max(2 * sequence, min(128 * sequence, _CPU_CACHE))


@dataclass(frozen=True)
class MemoryModel:
    work: Workload
    hardware: Hardware
    counts: ParameterCount
    is_trained: bool = True

    @cached_property
    def width(self) -> int:
        return self.hardware.width(self.work.precision)

    @cached_property
    def pushed(self) -> float:
        """On its way to vLLM a weight is gathered from its shards, joined, and kept until its layer is complete.

        Stacked experts need no joining. A layer's two stacks are 1.5 times the larger, and so is vLLM's copy.
        """
        buckets = 2 * BUCKET if self.hardware.samplers and self.hardware.gpu else 0
        return 3.0 * self.counts.largest * self.width + buckets

    @cached_property
    def runtime(self) -> float:
        """What a trainer's rank holds besides tensors."""
        return _GPU_RUNTIME + _GPU_GRAPHS * self._colocated if self.hardware.gpu else _CPU_RUNTIME

    @property
    def _colocated(self) -> bool:
        return self.work.new_tokens is not None and not self.hardware.samplers

    def trainer_tensors(self, choice: Choice, layout: Layout, stage: Stage) -> float:
        """The most that the trainer's own tensors take."""
        phases = self.phases(choice, layout, stage)
        return max(sum(phases[name].values()) for name in ("load", "train")) - self.runtime

    def phases(self, choice: Choice, layout: Layout, stage: Stage) -> dict[str, Parts]:
        """``load`` is the start, when Megatron copies the trained weights into its buffer."""
        held = self.held(choice, layout, stage)
        copy = {"workspace": stage.trained.total * self.width, "optimizer": 0.0, "reference": 0.0}
        if self.work.others:  # the last to be loaded has all the rest beside it
            trained = [own.trained.total for other, _, own in self._beside(layout, stage) if other.is_trained]
            copy = {"workspace": max([stage.trained.total, *trained]) * self.width}
        phases: dict[str, Parts] = {"load": held | copy}
        if self.work.new_tokens is not None:
            idle = self.idle(choice, held) | {"vllm_weights": self.vllm_weights(choice)}
            phases["push"] = (held if self.hardware.samplers else idle) | {"workspace": self.pushed}
            phases["sample"] = idle | {"kv_cache": self.kv_cache(choice), "workspace": self.sampling_room(choice)}
        return phases | {"train": held | self.passing(choice, layout, stage)}

    def held(self, choice: Choice, layout: Layout, stage: Stage) -> dict[str, float]:
        """What stays while the trainer has its turn. ``reference`` is all frozen models."""
        parts = self._held_alone(choice, layout, stage)
        for other, own_layout, own_stage in self._beside(layout, stage):
            theirs = other._held_alone(choice, own_layout, own_stage)
            if other.is_trained:
                for part in ("weights", "gradients", "optimizer"):
                    parts[part] += theirs[part]
            else:
                parts["reference"] += theirs["weights"]
        return parts

    def _held_alone(self, choice: Choice, layout: Layout, stage: Stage) -> dict[str, float]:
        work = self.work
        trained = stage.trained
        weights = stage.model.total * self.width
        owned = trained.dense / (layout.dp * layout.cp) + trained.experts * layout.ep / layout.stage_size
        parts = {
            "weights": weights + (trained.total * self.width if work.adapter else 0),
            "gradients": 4.0 * trained.total,
            "optimizer": owned * (8 if self.width == 4 else 12),  # in float32 the model is its own master copy
            "reference": weights if work.reference and not work.adapter else 0,
            "runtime": self.runtime,
        }
        if self._colocated and work.sampler_has_adapter and not self.hardware.gpu:  # on a GPU they wait on the host
            parts["vllm_weights"] = self.vllm_weights(choice)
        return parts

    def idle(self, choice: Choice, held: Parts) -> dict[str, float]:
        """What of that stays while vLLM has its turn. A pool's rank has none of it."""
        if self.hardware.samplers:
            return {"runtime": _GPU_RUNTIME + _GPU_GRAPHS if self.hardware.gpu else _CPU_RUNTIME}
        return {**held, "gradients": 0.0} | ({"optimizer": 0.0} if choice.offload and self.hardware.gpu else {})

    def passing(self, choice: Choice, layout: Layout, stage: Stage) -> dict[str, float]:
        """What micro-batches add, when they are full and every token is trained. The models take turns."""
        each_model = [self._passing_alone(choice, layout, stage)]
        for other, own_layout, own_stage in self._beside(layout, stage):
            # A pass with no gradients takes no more than one that recomputes.
            own_choice = replace(choice, ep=own_layout.ep, recompute=choice.recompute or not other.is_trained)
            each_model.append(other._passing_alone(own_choice, own_layout, own_stage))
        return max(each_model, key=lambda parts: sum(parts.values()))

    def _beside(self, layout: Layout, stage: Stage) -> Iterator[tuple["MemoryModel", Layout, Stage]]:
        """Each other model, with its layout and its part on the same stage."""
        for other in self._others:
            own_layout = layout.for_other_model(other.work.shape)
            yield other, own_layout, other.counts.stage(own_layout, stage.number)

    @cached_property
    def _others(self) -> list["MemoryModel"]:
        alone = replace(self.work, reference=False, others={}, new_tokens=None, adapter=None)
        return [
            MemoryModel(replace(alone, shape=other.shape), self.hardware, ParameterCount(other.shape), other.trained)
            for other in self.work.others.values()
        ]

    @property
    def trained_parameters(self) -> int:
        """Of all models."""
        return self.counts.trained + sum(other.counts.trained for other in self._others if other.is_trained)

    def _passing_alone(self, choice: Choice, layout: Layout, stage: Stage) -> dict[str, float]:
        work = self.work
        tokens = self.tokens(choice, layout)
        tokens += -tokens % ROW_MULTIPLE if self.hardware.gpu else 0
        tokens = ceil(tokens / layout.cp)
        each = Activations(work.shape, self._step_settings(choice))
        by_kind = [each.layer(spec) if count else 0 for spec, count in zip(work.shape.kinds, stage.kinds, strict=True)]
        whole = sum(size * count for size, count in zip(by_kind, stage.kinds, strict=True))
        sent_on = each.between if stage.number < layout.pp - 1 else 0
        one = tokens * ((stage.layers * each.between if choice.recompute else whole) + sent_on)
        kept = one * min(layout.pp - stage.number, self.groups(layout))
        # Without recomputation, Megatron's linear layers add their weights' gradients up in place.
        whole_gradient = choice.recompute or work.shape.experts is not None
        in_a_layer = tokens * (each.backward + max(by_kind) * choice.recompute)
        peak = kept + in_a_layer + self.counts.largest_in_a_layer(layout) * self.width * whole_gradient
        vocabulary = work.shape.vocab / layout.tp
        logits = 0.0
        # The gradient of the embedding or of the output layer is whole before it is added up.
        table = 0 if work.adapter else vocabulary * work.shape.hidden * self.width
        waiting = table if work.shape.tied and layout.pp == 1 else 0  # the output layer's, for the embedding's
        if stage.number == 0:
            # The sum of the two is a third table where autograd cannot add in place. On a CPU it was seen to.
            summed = waiting if self.hardware.gpu else 0
            in_the_embedding = table + summed + tokens * (each.between + each.gathered)
            peak = max(peak, kept - one + in_the_embedding) + waiting
        if stage.number == layout.pp - 1 and work.shape.head == "scalar":
            peak = max(peak, kept + tokens * (2 * each.between + 8 * work.shape.hidden))  # it reads them in float32
        elif stage.number == layout.pp - 1:
            chunk = min(work.chunk, tokens) * vocabulary
            # In float32, beside their gradient or, on a CPU, their exponentials.
            logits = table + chunk * (4 + self.width if self.hardware.gpu else 8)
            in_the_head = tokens * (2 * each.between + 2 * work.shape.hidden * self.width) + logits
            peak = max(peak, kept + in_the_head)
        peak += tokens * each.gathered
        return {"activations": peak * _SMALL_TENSORS - logits, "logits": logits}

    def _step_settings(self, choice: Choice) -> StepSettings:
        work = self.work
        splits_tokens = choice.sequence_parallel or work.shape.experts is not None
        return StepSettings(
            tp=choice.tp,
            ep=choice.ep,
            cp=choice.cp,
            token_sharers=choice.tp if splits_tokens else 1,
            width=self.width,
            gpu=self.hardware.gpu,
            frozen=work.adapter is not None,
            dropout=work.adapter is not None and work.adapter_dropout > 0,
            adapts_experts=work.adapter is not None and work.adapter.has_experts,
        )

    def tokens(self, choice: Choice, layout: Layout) -> int:
        """In the largest micro-batch: the budget, but no more than a replica has and no less than one sequence."""
        least = self.work.together * self.work.length
        return max(least, min(choice.tokens, least * self.groups(layout)))

    def groups(self, layout: Layout) -> int:
        """The most micro-batches that a replica can have in a step."""
        return ceil(self.work.samples / self.work.together / layout.dp)

    def vllm_weights(self, choice: Choice) -> float:
        """Each engine holds every expert."""
        model, size = self.work.shape, choice.vllm_tp
        # Ranks that share a key-value head each have its projections. So it is with a latent vector.
        repeated = model.hidden * (_cache_per_token(model, size) * size - _cache_per_token(model, 1))
        adapter = self.counts.trained if self.work.sampler_has_adapter else 0
        return (self.counts.parameters + repeated + adapter) * self.width / size

    def vllm_workspace(self, choice: Choice) -> float:
        """A step's activations, and the logits with the copies that top-p sorts."""
        model = self.work.shape
        if not self.hardware.gpu:  # these are small there, beside the packed copy of float32 weights
            return self.vllm_weights(choice) if self.width == 4 else 0
        inner = max(block.inner_width for block in model.block_counts)
        activations = _VLLM_TOKENS * (inner / choice.vllm_tp + 4 * model.hidden) * self.width
        return activations + _VLLM_SEQUENCES * model.vocab * 24

    def sampling_room(self, choice: Choice) -> float:
        """In a pool, weights arrive while the KV cache stays."""
        return self.vllm_workspace(choice) + (self.pushed if self.hardware.samplers else 0)

    def sequence_cache(self, choice: Choice) -> float:
        """The cache of one sequence of the full length."""
        model, size = self.work.shape, choice.vllm_tp
        state = sum(block.state_per_sequence(size) * count for block, count in model.block_counts.items())
        return _cache_per_token(model, size) * self.width * self.work.length + 8 * state

    def kv_cache(self, choice: Choice) -> float:
        """What the share leaves for it, or the one sequence without which vLLM does not start."""
        if not self.hardware.gpu:
            return cpu_cache_bytes(self.work.shape, self.work.length)
        return max(self.sequence_cache(choice), self.vllm_room(choice))

    def vllm_room(self, choice: Choice) -> float:
        share = choice.vllm_share * (self.hardware.memory or 0)
        return share - self.vllm_weights(choice) - self.vllm_workspace(choice)


def most_sequences(shape: ModelShape, ranks: int, share: float, memory: float) -> int:
    """How many sequences of a model with linear attention vLLM can run at once, on ``ranks`` GPUs of ``memory`` bytes.

    vLLM refuses to start with a ``max_num_seqs`` above the cache's number of blocks. Even the shortest sequence has a
    page in every layer, which is several blocks, so this stays well below that number.
    """
    hardware = Hardware(device="cuda", devices=ranks, per_node=ranks, memory=memory)
    memory_model = MemoryModel(Workload(shape=shape, length=1), hardware, ParameterCount(shape))
    page = 4 * _largest_state(shape, ranks)  # as large as one layer's state, in float32
    sequences = memory_model.vllm_room(Choice(vllm_tp=ranks, vllm_share=share)) // (page * shape.layers)
    return int(min(max(sequences, 1), _VLLM_SEQUENCES))


def _cache_per_token(shape: ModelShape, tp: int) -> float:
    """A layer with a window is counted in full, as vLLM holds a whole prompt's keys at first."""
    return sum(block.cache_per_token(tp) * count for block, count in shape.block_counts.items())


def _largest_state(shape: ModelShape, tp: int) -> float:
    return max(block.state_per_sequence(tp) for block in shape.block_counts)
