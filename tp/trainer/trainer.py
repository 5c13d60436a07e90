"""What a method trains through: any number of models, by role, on one parallel state.

Every rank makes the same calls, each with the groups that it has.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from tp.device import checkpoint_io, megatron, world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.errors import InputError, JobError
from tp.extend.family import Head, ModelShape
from tp.models.layout import Layout
from tp.plan.choice import resolve_auto
from tp.trainer import passes
from tp.trainer.batch import Loss
from tp.trainer.config import PolicyConfig
from tp.trainer.loaded import LoadedModel, ModelSetup
from tp.trainer.logprobs import TopK
from tp.trainer.lora import adapters_off
from tp.trainer.optimizer import Optimizer
from tp.trainer.passes import Arrays, Groups, Watch
from tp.trainer.schedule import learning_rate
from tp.trainer.stored import Stored, Unread, with_new_head

PerToken = list[list[list[float]]]
"""[group][sample][trained token]. A skipped sample has none."""
POLICY, REFERENCE = "policy", "reference"


@dataclass(frozen=True, kw_only=True)
class OtherModel:
    shape: ModelShape
    weights: Stored
    learning_rate: float | None = None
    """None is frozen."""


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
    others: Mapping[str, OtherModel] = field(default_factory=dict)
    """By role."""
    offload: bool = False
    """Whether the optimizers' state leaves the device during the sampler's turn."""
    resuming: bool = False
    """Whether `Trainer.restore` is expected. The weights that it replaces are then read only if they are used first."""
    colocation: Colocation = field(default_factory=Colocation)
    clock: Clock = field(default_factory=Clock)


class Trainer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup = replace(setup, policy=resolve_auto(setup.policy))
        layout = setup.policy.megatron_cfg.layout(world.size())
        world.await_others(setup.clock.beat)
        _start_parallel_state(layout)
        megatron.prepare(setup.device)
        setup.colocation.take(self, self._release)
        self._models: dict[str, LoadedModel] = {}
        self._unread_weights: dict[str, Stored] = {}
        for role, model in _model_setups(setup).items():
            if setup.resuming and model.trained and not model.config.lora_cfg.enabled:
                self._unread_weights[role] = model.weights
                model = replace(model, weights=Unread(model.weights, model.shape))
            own_layout = layout if role in (POLICY, REFERENCE) else layout.for_other_model(model.shape)
            self._models[role] = LoadedModel(model, own_layout, setup.device, setup.clock, setup.seed)
        self._unread_masters = dict(self._unread_weights)
        self._policy = self._models[POLICY]
        self._shape = setup.shape
        self.adapter = self._policy.adapter

    @property
    def updates(self) -> int:
        """The policy's."""
        return self._policy.updates

    @property
    def learning_rate(self) -> float:
        """The policy's."""
        return self._policy.learning_rate

    def schedule(self, step: int, total: int) -> None:
        """Gives each trained model its learning rate for that step."""
        for model in self._models.values():
            model.learning_rate = learning_rate(model.setup.config, step, total)

    def step(
        self,
        groups: Groups,
        loss: Loss,
        *,
        model: str = POLICY,
        watch: Watch | None = None,
        before_update: Callable[[], None] | None = None,
        load_balancing: float = 0.0,
    ) -> dict[str, float]:
        """One optimizer update. Returns ``loss``, ``grad_norm`` and the loss's own metrics, alike on all ranks.

        ``watch`` is shown each micro-batch, on one rank. Then ``before_update`` is called: if it raises, the weights
        stay. ``load_balancing`` is the weight of the experts' load-balancing loss, which ``loss`` leaves out.
        """
        chosen = self._find(model)
        if chosen.optimizer is None:
            raise ValueError(f"the {model} is frozen; give it a learning_rate in the method's requirements")
        with self._setup.clock.phase("train"):
            self._take_turn()
            routed = self._routed(groups, model)
            metrics = passes.measure(chosen, routed, loss, train=True, watch=watch, load_balancing=load_balancing)
            if chosen is self._policy:
                self._setup.clock.count("tokens", sum(len(sample.ids) for group in groups for sample in group))
            if before_update:
                before_update()
            metrics["grad_norm"] = chosen.optimizer.step(chosen.learning_rate)
        chosen.updates += 1
        whose = "the" if model == POLICY else f"the {model}'s"
        for name, words in (("loss", "loss"), ("grad_norm", "gradient")):
            if not math.isfinite(metrics[name]):
                raise JobError(
                    f"{whose} {words} is {metrics[name]} in update {chosen.updates}; "
                    "lower the learning rate, or check the data, the rewards and any loss of your own"
                )
        return metrics

    def evaluate(
        self, groups: Groups, loss: Loss, *, model: str = POLICY, watch: Watch | None = None
    ) -> dict[str, float]:
        """``loss`` and the loss's own metrics, with no update."""
        self._take_turn()
        return passes.measure(self._find(model), self._routed(groups, model), loss, train=False, watch=watch)

    def logprobs(self, groups: Groups, reference: bool = False, *, model: str = POLICY) -> PerToken:
        """``reference=True`` is short for ``model="reference"``, the initial policy."""
        return _as_lists(self.outputs(groups, REFERENCE if reference else model, "vocabulary"))

    def values(self, groups: Groups, *, model: str) -> PerToken:
        """The scalar head's output for all that comes before each trained token."""
        return _as_lists(self.outputs(groups, model, "scalar"))

    def outputs(self, groups: Groups, role: str, head: Head, top_k: int = 0) -> Arrays:
        """`logprobs` or `values` as arrays. With ``top_k``, see `passes.per_token`; all those ids are the policy's."""
        is_under_adapter = role == REFERENCE and self._setup.reference and self.adapter is not None
        chosen = self._policy if is_under_adapter else self._find(role, head)
        among = min(chosen.setup.shape.vocab, self._shape.vocab)
        groups = self._routed(groups, role)
        self._take_turn()
        with self._setup.clock.phase("logprobs"), adapters_off(chosen.module) if is_under_adapter else nullcontext():
            return passes.per_token(chosen, groups, TopK(min(top_k, among), among) if top_k else None)

    def weights(self, base: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The policy's trained tensors by their Hugging Face or peft names.

        With ``base``, the model as vLLM takes it: each layer's experts are stacked, and an adapter is left out. One on
        the experts is merged instead.
        """
        self._read_weights()
        if not base:
            return self._policy.trained.stream()
        return self._policy.base.stream(stacked=True, merged=bool(self.adapter and self.adapter.has_experts))

    def load_adapter(self, stored: Stored) -> None:
        """Starts from an adapter that was trained before. Call it before anything is sampled."""
        self._take_turn()
        self._policy.trained.load(stored, self._setup.clock.beat)
        self._optimizers[POLICY].refine_masters(stored)

    def stage(self, folder: Path, copy: bool = False) -> checkpoint_io.Write:
        """Returns what writes the tensors into the folder. With ``copy``, training may go on while a thread does."""
        self._take_turn()
        return checkpoint_io.stage(self._sharded(copy), folder, self._setup.device, self._setup.clock.beat)

    def state(self) -> dict[str, Any]:
        """All that is not a tensor."""
        state: dict[str, Any] = {
            "updates": self.updates,
            "precision": "bfloat16" if self._policy.module.config.bf16 else "float32",
            "adapter": self.adapter and asdict(self.adapter),
        }
        if self._shape.head == "scalar":
            state["head"] = "scalar"
        if self._shape._overrides:
            state["hf_config_overrides"] = self._shape._overrides
        others = {role: {"updates": self._models[role].updates} for role in self._optimizers if role != POLICY}
        return state | {"models": others} if others else state

    def restore(self, folder: Path, state: Mapping[str, Any]) -> None:
        saved = {POLICY: state, **state.get("models", {})}
        if saved.keys() != self._optimizers.keys():
            raise InputError(
                f"the checkpoint has trained {', '.join(saved)}, and the method now trains "
                f"{', '.join(self._optimizers)}; restore its settings, or start a new run with --init-from"
            )
        self._take_memory()
        with torch.no_grad():
            checkpoint_io.load(self._sharded(), folder, self._setup.clock.beat)
        for role, optimizer in self._optimizers.items():
            self._models[role].updates = saved[role]["updates"]
            optimizer.finish_loading(saved[role]["updates"])
        self._unread_weights.clear()
        self._unread_masters.clear()

    @property
    def _optimizers(self) -> dict[str, Optimizer]:
        return {role: model.optimizer for role, model in self._models.items() if model.optimizer}

    def _sharded(self, copy: bool = False) -> dict[str, Any]:
        """One checkpoint holds all trained models. The keys of the others begin with ``models.ROLE.``."""
        tensors = []
        for role, optimizer in self._optimizers.items():
            tensors += optimizer.sharded("" if role == POLICY else f"models.{role}.", copy)
        return {str(number): tensor for number, tensor in enumerate(tensors)}

    def _find(self, role: str, head: Head | None = None) -> LoadedModel:
        if role not in self._models:
            raise ValueError(f"this trainer was started without a {role} model; name it in the method's requirements")
        model = self._models[role]
        if head and model.setup.shape.head != head:
            raise ValueError(f"the {role} has a {model.setup.shape.head} head, and this needs a {head} head")
        return model

    def _routed(self, groups: Groups, role: str) -> Groups:
        """Only the policy follows the samples' routes. Every other model has its own router."""
        if role != POLICY:
            return [[replace(one, routes=None) for one in group] for group in groups]
        shape = self._shape
        wanted = (shape.layers, shape.experts.active if shape.experts else 0)
        for routes in [sample.routes for group in groups for sample in group if sample.routes is not None]:
            if routes.shape[1:] != wanted:
                raise ValueError(f"a sample's routes are {routes.shape[1:]} for each token, and must be {wanted}")
        return groups

    def _take_turn(self) -> None:
        """Every pass, update and save begins here, so none sees weights that have not been read."""
        self._take_memory()
        self._read_weights()
        for role, stored in self._unread_masters.items():
            if self._models[role].module.config.bf16:  # in float32 they are the model's own
                self._optimizers[role].refine_masters(stored)
        self._unread_masters.clear()

    def _read_weights(self) -> None:
        """This may be during the sampler's turn, when the master weights may be off the device."""
        for role, stored in self._unread_weights.items():
            self._models[role].base.load(stored, self._setup.clock.beat)
        self._unread_weights.clear()

    def _take_memory(self) -> None:
        if self._setup.colocation.take(self, self._release):
            for optimizer in self._optimizers.values():
                optimizer.reclaim()

    def _release(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.release(self._setup.offload)


def _as_lists(arrays: Arrays) -> PerToken:
    return [[one.tolist() for one in group] for group in arrays]


def _start_parallel_state(layout: Layout) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,  # only Megatron's own checkpoints use them, and each peer takes a socket
    )


def _model_setups(setup: Setup) -> dict[str, ModelSetup]:
    """In the order of loading. Under an adapter the policy is its own reference."""
    policy = ModelSetup(
        config=setup.policy, shape=setup.shape, weights=setup.weights, trained=True, temperature=setup.temperature
    )
    setups = {POLICY: policy}
    if setup.reference and not setup.policy.lora_cfg.enabled:
        setups[REFERENCE] = replace(policy, trained=False)
    for role, other in setup.others.items():
        trained = other.learning_rate is not None
        setups[role] = ModelSetup(
            config=setup.policy.for_other_model(other.learning_rate or 0.0),
            shape=other.shape,
            weights=with_new_head(other.weights, other.shape) if trained else other.weights,
            trained=trained,
            temperature=setup.temperature,
            has_fewer_ids=other.shape.vocab < setup.shape.vocab,
        )
    return setups
