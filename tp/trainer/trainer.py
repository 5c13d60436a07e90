"""The handle that a method trains through. Every rank makes the same calls, each with the groups that it has."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tp.device import attention, megatron, world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.errors import JobError
from tp.extend.family import ModelShape
from tp.models.shards import weight_map
from tp.plan.choice import resolve_auto
from tp.plan.flops import Flops
from tp.trainer.balancing import BatchBalancer, ReplicaBatch
from tp.trainer.batch import Batch, Loss, Sample
from tp.trainer.config import PolicyConfig
from tp.trainer.lora import adapters_off, dropping
from tp.trainer.model import Model
from tp.trainer.optimizer import Optimizer
from tp.trainer.packing import pack
from tp.trainer.parameters import Parameters
from tp.trainer.stored import Stored

Groups = Sequence[Sequence[Sample]]


@dataclass(frozen=True, kw_only=True)
class Setup:
    policy: PolicyConfig
    shape: ModelShape
    weights: Stored
    device: torch.device
    seed: int = 0
    temperature: float = 1.0
    reference: bool = False
    """Whether `Trainer.logprobs` can be asked for the initial model's."""
    offload: bool = False
    """Whether the optimizer's state leaves the device during the sampler's turn."""
    colocation: Colocation = field(default_factory=Colocation)
    clock: Clock = field(default_factory=Clock)


class Trainer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup = replace(setup, policy=resolve_auto(setup.policy))
        policy, shape = setup.policy, setup.shape
        self._layout = layout = policy.megatron_cfg.layout(world.size())
        world.await_others(setup.clock.beat)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,  # only Megatron's own checkpoints use them, and each peer takes a socket
        )
        megatron.prepare(setup.device)
        setup.colocation.take(self, self._release)
        self.adapter = policy.lora_cfg.adapter(shape)
        self._flops = Flops.of(shape, self.adapter)
        self._model, self._base = self._load()
        self._trained = self._base.adapt(self.adapter, setup.seed) if self.adapter else self._base
        self._optimizer = Optimizer(self._model, self._trained, policy, setup.device, setup.clock.beat)
        if self._model.config.bf16 and not self.adapter:
            self._optimizer.refine_masters(setup.weights)
        self._frozen = self._load()[0].requires_grad_(False) if setup.reference and not self.adapter else None
        self._balancer = BatchBalancer(
            replicas=[layout.replica_ranks(number) for number in range(layout.dp)],
            budget=policy.sequence_packing.train_mb_tokens,
            stages=layout.pp,
            share=not shape.is_recurrent,
        )
        self.is_reporting_rank = self._model.post_process and parallel_state.get_tensor_model_parallel_rank() == 0
        """Whether this is the one rank of its replica whose losses and log-probs count."""
        self.learning_rate = policy.optimizer.kwargs.lr
        self.updates = 0

    def step(self, groups: Groups, loss: Loss, *, before_update: Callable[[], None] | None = None) -> dict[str, float]:
        """One optimizer update. Returns ``loss``, ``grad_norm`` and the loss's own metrics, alike on all ranks.

        ``before_update`` is called once the loss has seen every micro-batch. If it raises, the weights stay.
        """
        with self._setup.clock.phase("train"):
            self._take_turn()
            self._optimizer.zero_grad()
            with dropping(self._model, self._setup.policy.lora_cfg.dropout, self._setup.seed, self.updates):
                metrics = self._measure(groups, loss, train=True)
            if before_update:
                before_update()
            metrics["grad_norm"] = self._optimizer.step(self.learning_rate)
        self.updates += 1
        for name, words in (("loss", "loss"), ("grad_norm", "gradient")):
            if not math.isfinite(metrics[name]):
                raise JobError(
                    f"the {words} is {metrics[name]} in update {self.updates}; "
                    "lower the learning rate, or check the data and the rewards"
                )
        return metrics

    def evaluate(self, groups: Groups, loss: Loss) -> dict[str, float]:
        """``loss`` and the loss's own metrics, with no update."""
        self._take_turn()
        return self._measure(groups, loss, train=False)

    def logprobs(self, groups: Groups, reference: bool = False) -> list[list[list[float]]]:
        """[group][sample][trained token], by the policy or by the initial model. A skipped sample has none."""
        if reference and not self._setup.reference:
            raise ValueError("this trainer was started without a reference model")
        self._take_turn()
        replica_batch = self._balancer.balance(groups, whole_groups=False)
        computed: list[Tensor] = []

        def keep(batch: Batch) -> Tensor:
            computed.append(batch.logprobs)
            return batch.logprobs.sum()

        with self._setup.clock.phase("logprobs"), adapters_off(self._model) if reference else nullcontext():
            self._run((reference and self._frozen) or self._optimizer.model, replica_batch, keep, train=False)
        outgoing = defaultdict(list)
        values = iter(torch.cat(computed).tolist() if computed else ())
        for prefix_groups, senders in (
            zip(replica_batch.micro_batches, replica_batch.senders, strict=True) if self.is_reporting_rank else ()
        ):
            for prefix_group, sender in zip(prefix_groups, senders, strict=True):
                for place, sample in zip(prefix_group.places, prefix_group.samples, strict=True):
                    outgoing[sender].append((place, [next(values) for _ in range(sample.targets)]))
        found = {place: row for rows in world.exchange(outgoing).values() for place, row in rows}
        return [[found.get((i, j), []) for j in range(len(group))] for i, group in enumerate(groups)]

    def weights(self, base: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The trained tensors by their Hugging Face or peft names, or with ``base`` the model under an adapter."""
        return (self._base if base else self._trained).stream()

    def load_adapter(self, stored: Stored) -> None:
        """Starts from an adapter that was trained before. Call it before anything is sampled."""
        self._take_turn()
        self._trained.load(stored, self._setup.clock.beat)
        self._optimizer.refine_masters(stored)

    def stage(self, folder: Path, copy: bool = False) -> Callable[[], None]:
        """Returns what writes the tensors into the folder. With ``copy``, training may go on while a thread does."""
        self._take_turn()
        return self._optimizer.stage(folder, copy)

    def state(self) -> dict[str, Any]:
        """All that is not a tensor."""
        precision = "bfloat16" if self._model.config.bf16 else "float32"
        return {"updates": self.updates, "precision": precision, "adapter": self.adapter and asdict(self.adapter)}

    def restore(self, folder: Path, state: Mapping[str, Any]) -> None:
        self._take_turn()
        self.updates = state["updates"]
        self._optimizer.load(folder, self.updates)

    def _measure(self, groups: Groups, loss: Loss, train: bool) -> dict[str, float]:
        counts = [[sample.targets for sample in group if sample.targets] for group in groups]
        units = {"token": sum(map(sum, counts)), "sample": sum(map(len, counts)), "group": sum(map(bool, counts))}
        normaliser = max(1, sum(world.gather(units[loss.per])))
        sums: dict[str, Any] = defaultdict(float)
        entries: dict[str, int] = defaultdict(int)

        def weigh(batch: Batch) -> Tensor:
            losses, metrics = loss.function(batch)
            total = losses.sum() / normaliser
            for name, values in {**metrics, "loss": total}.items():
                sums[name] += values.detach().double().sum()
                entries[name] += values.numel()
            return total

        replica_batch = self._balancer.balance(groups, whole_groups=loss.per == "group")
        self._run(self._optimizer.model, replica_batch, weigh, train)
        if train:
            self._setup.clock.count("tokens", sum(len(sample.ids) for group in groups for sample in group))
        fractions = {name: (float(sums[name]), entries[name]) for name in sums if self.is_reporting_rank}
        totals = world.totals(fractions)
        means = {name: total / count for name, (total, count) in totals.items() if count}
        return means | {"loss": totals["loss"][0] if "loss" in totals else 0.0}  # which is divided already

    def _run(self, model: Any, replica_batch: ReplicaBatch, reduce: Callable[[Batch], Tensor], train: bool) -> None:
        setup = self._setup
        multiple = math.lcm(
            attention.granularity(setup.device), self._layout.tp if self._model.config.sequence_parallel else 1
        )

        def forward(micro_batches: Iterator[Any], module: Any) -> tuple[Any, Callable[[Any], Any]]:
            setup.clock.beat()
            row = pack(next(micro_batches), multiple, setup.device)
            if train and self.is_reporting_rank:
                setup.clock.count("flops", self._flops.total(len(row.ids) - row.filler, len(row.targets), row.pairs))
            output = module(row, setup.temperature, setup.policy.logprob_chunk_size)

            def finish(output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, None]:
                lengths = torch.tensor([sample.targets for sample in row.samples], device=setup.device)
                # An empty micro-batch still goes backward, because the other ranks wait for it.
                total = reduce(Batch(*output, lengths, row.samples)) if row.samples else output[0].sum()
                return total, torch.zeros((), dtype=torch.int), None

            return output, finish

        with torch.set_grad_enabled(train):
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

    def _load(self) -> tuple[Model, Parameters]:
        setup = self._setup
        dtype = world.precision(setup.policy.precision, setup.device)
        with megatron.placed(setup.device):
            model = Model(setup.shape, self._layout, dtype, setup.policy.megatron_cfg)
        parameters = Parameters(model, setup.shape, self._layout, weight_map(setup.shape))
        parameters.load(setup.weights, setup.clock.beat)
        return model, parameters

    def _take_turn(self) -> None:
        if self._setup.colocation.take(self, self._release):
            self._optimizer.reclaim()

    def _release(self) -> None:
        self._optimizer.release(self._setup.offload)
