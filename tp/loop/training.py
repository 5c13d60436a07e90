"""The training loop around a method: its engines, its steps, validation, checkpoints and stopping."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from tp.data.by_task import first_of_each_task
from tp.data.energon.config import EnergonData
from tp.data.example import Example
from tp.data.splits import open_data
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.rate import peak_rate
from tp.device.weight_sync import WeightSyncGroup
from tp.envs.tasks import blank_data
from tp.errors import InputError, Interrupted
from tp.inference.inbox import Scoring
from tp.inference.letters import StreamPlan
from tp.inference.sampler import RolloutPaused, Sampler
from tp.loop.agreement import Agreement, Tolerance
from tp.loop.batching import Batching
from tp.loop.config import LoopConfig, SampledPolicyConfig
from tp.loop.data_loader import DataLoader, DataStream, EncodedRow, RowChooser
from tp.loop.end_of_step import EndOfStep
from tp.loop.group_stream import GroupStream, Label, Prompt
from tp.loop.models import model_folders, model_shapes
from tp.loop.performance import PerformanceMetrics
from tp.loop.placing import plan_here, require_room_for_reference
from tp.loop.sampling import start_with_sampler
from tp.loop.saving import RestoreData, SaveData, Saver
from tp.loop.undeclared import UndeclaredMethod, as_method
from tp.models.faults import require_faithful
from tp.plan.choice import resolve_auto
from tp.plan.workload import GIB
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.init_from import initial_checkpoints
from tp.runs.job import Job
from tp.runs.log import say
from tp.runs.pins import TRAINING_DATA, Pins
from tp.runs.run import Run
from tp.trainer.schedule import rate_change
from tp.trainer.stored import Safetensors, stored_weights
from tp.trainer.trainer import OtherModel, Setup, Trainer

_T = TypeVar("_T")
_Work = Callable[[list[_T]], Mapping[str, float]]
_Metrics = Callable[[], Mapping[str, float]]
_Opener = Callable[[], DataStream[_T]]


class Training:
    """It starts the models that the config's `MethodConfig.requirements` name, and a sampler if the policy has one."""

    sampler: Sampler
    agreement: Agreement
    loader: DataStream[Any]

    def __init__(self, job: Job, loop: LoopConfig | None = None, *, reference: bool = False) -> None:
        """``loop`` and ``reference`` are for a config that declares no requirements."""
        method = as_method(job.config)
        if method is None:
            raise InputError("tp.Training needs a config with tp's `policy` section; derive it from tp.MethodConfig")
        declared = method.without_reference() if isinstance(method, UndeclaredMethod) else method.requirements()
        requirements = replace(declared, loop=loop or declared.loop, reference=reference or declared.reference)
        self._job = job
        self._method = method
        self._has_sampler = isinstance(method.policy, SampledPolicyConfig)
        self._loop = requirements.loop
        self.step = 0
        """The step that is being taken, from 1, or the one that is being validated."""
        self.state: dict[str, Any] = {}
        """A method's own state, as JSON values, the same on all ranks. Checkpoints keep it."""
        job.beat()
        self.clock = Clock(job.beat)
        device = world.start(job.device)
        sync_group = WeightSyncGroup(job.rank, job.world_size, job.samplers, device) if job.samplers else None

        folders = model_folders(job, method.policy, requirements)
        work = requirements.workload(method.policy, model_shapes(folders, method.policy, requirements).__getitem__)
        if job.rank == 0 and job.context._reader > 1:  # an older run goes on with the model as it took it
            for role, folder in folders.items():
                require_faithful(folder, work.others[role].shape if role in work.others else work.shape)
        plan = plan_here(method.policy, work, device, job.samplers)
        if requirements.reference and not declared.reference:
            require_room_for_reference(plan)
        policy = resolve_auto(method.policy, plan.best.choice)
        dtype = world.precision(policy.precision, device)
        self.bfloat16 = dtype == torch.bfloat16
        self._performance = PerformanceMetrics(job, self.clock, plan.best.peak / GIB, peak_rate(device, dtype))

        self.tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, job.context)
        self._open_data()
        for checkpoint in initial_checkpoints(job.init_from):
            checkpoint.require_sound(job.rank, job.world_size, job.beat)
        world.await_others(job.beat)

        others = {
            role: OtherModel(
                shape=work.others[role].shape, weights=Safetensors(folders[role]), learning_rate=model.learning_rate
            )
            for role, model in requirements.models.items()
        }
        setup = Setup(
            policy=policy,
            shape=work.shape,
            weights=stored_weights(folders["policy"], job.init_from, work.shape),
            device=device,
            seed=self._loop.seed,
            reference=requirements.reference,
            others=others,
            resuming=world.gather(bool(Checkpoints(job.dir).paths()))[0],
            clock=self.clock,
        )
        if isinstance(policy, SampledPolicyConfig):
            self.trainer, self.sampler = start_with_sampler(job, setup, self.tokenizer, folders["policy"], sync_group)
            dropout = policy.lora_cfg.enabled and policy.lora_cfg.dropout > 0
            tolerance = Tolerance(policy.generation, work.shape, dtype, self.state)
            self.agreement = Agreement(self.trainer, tolerance, dropout=dropout)
        else:
            self.trainer = Trainer(setup)

    def _open_data(self) -> None:
        data, loop = self._method.data, self._loop
        self._shuffle_seed = loop.seed if data and data.shuffle else None
        self._most_val_rows = loop.max_val_samples
        if isinstance(data, EnergonData):  # shards are streamed, and come in through `run_on`
            return
        self._data = open_data(data, self._job.context, seed=loop.seed) if data else blank_data(loop.max_val_samples)
        if not any(example._task for example in self._data.kinds):
            return
        if self._data.validation:
            self._data = replace(self._data, validation=first_of_each_task(self._data.validation, loop.max_val_samples))
            self._most_val_rows = None
        if self._job.rehearsal:  # whose two steps are to see every task
            self._data = replace(self._data, train=first_of_each_task(self._data.train, 4))
            self._shuffle_seed = None

    def run(
        self,
        size: int,
        encode: Callable[[Example], _T | None],
        step: _Work[EncodedRow[_T]],
        validate: _Work[EncodedRow[_T]],
    ) -> None:
        """Calls ``step`` with this rank's share of each ``size`` rows, and logs what it returns under ``train/``.

        ``encode`` turns a row into tokens, or into None where it is too long.
        """
        self.run_on(*self._loaders(encode), size, step, validate)

    def _loaders(self, encode: Callable[[Example], _T | None]) -> tuple[DataLoader[_T], _Opener[EncodedRow[_T]] | None]:
        for example in self._data.kinds:  # so that a row which the template cannot take stops the run now
            encode(example)
        loader = DataLoader(self._data.train, encode, self._loop.max_num_epochs, self._shuffle_seed)
        loader.accepts_other_rows = Pins.of(self._job.dir).accepting
        held_out = None if self._data.validation is None else partial(DataLoader, self._data.validation, encode)
        return loader, held_out

    def run_on(
        self,
        loader: DataStream[_T],
        held_out: _Opener[_T] | None,
        size: int,
        step: _Work[_T],
        validate: _Work[_T],
        start: int = 0,
    ) -> None:
        """As `run`, on rows from elsewhere. ``held_out`` opens the validation rows, anew for each validation.

        A run that has no checkpoint begins after the step ``start``.
        """
        self.loader = loader
        validation = partial(self._validate_on, held_out, validate) if held_out else None
        end_of_step, resumed = self._resume(loader.restore, validation, size, start)
        total = min(self._loop.max_num_steps, end_of_step.saver.batching.steps(loader))
        self._begin(end_of_step, resumed, total)
        rows = self._next_rows(size)
        while rows is not None:
            with self._job._time_limit.timing("step"):
                metrics = self._step(partial(self._train_on, rows, step), total)
                # Looking ahead shows whether this step is the last. A checkpoint has the position from before.
                save_position = partial(loader.save, loader.state())
                rows = self._next_rows(size)
            end_of_step.conclude(self.step, metrics, save_position, last=rows is None)
        self._say_dropped(loader.dropped)

    def run_on_groups(
        self,
        plan: StreamPlan,
        entries: Callable[[Label], Sequence[Any]],
        scoring: Scoring,
        step: Callable[[GroupStream[Any]], Mapping[str, float]],
        validate: _Work[Prompt],
        chooser: RowChooser | None = None,
    ) -> None:
        """As `run`, for a method whose step asks a `GroupStream` for its next batch."""
        loader, held_out = self._loaders(self.sampler.limits.prompt)
        loader.chooser = chooser
        last_step = self._loop.max_num_steps
        stream: GroupStream[Any] = GroupStream(self.sampler, loader, plan, entries, scoring, last_step)
        validation = partial(self._validate_on, held_out, validate) if held_out else None
        end_of_step, resumed = self._resume(stream.restore, validation, stream.size, 0)
        steps_of_data = max(end_of_step.saver.batching.steps(loader), self.step + stream.steps_in_hand)
        total = min(last_step, steps_of_data)
        with self._sampling(end_of_step), closing(stream):
            self._begin(end_of_step, resumed, total)
            more = stream.read_ahead()
            while more:
                with self._pausable_step(end_of_step, stream.save):
                    metrics = self._step(lambda: {**step(stream), "dropped_rows": loader.dropped}, total)
                    more = stream.read_ahead()
                end_of_step.conclude(self.step, metrics, stream.save, last=not more)
        self._say_dropped(loader.dropped)

    def _must_pause(self) -> bool:
        """Without checkpoints a pause would save nothing."""
        return self._method.checkpointing.enabled and self._job._must_stop_at_once()

    @contextmanager
    def _pausable_step(self, end_of_step: EndOfStep, save: SaveData) -> Iterator[None]:
        try:
            with self._job._time_limit.timing("step"), end_of_step.pausing():
                yield
        except RolloutPaused:
            end_of_step.interrupt(self.step - 1, save)

    @contextmanager
    def _sampling(self, end_of_step: EndOfStep) -> Iterator[None]:
        """A job that fails does not wait for its pool."""
        end_of_step.pausing = partial(self.sampler.pausing, self._must_pause)
        try:
            yield
        except Interrupted:
            self.sampler.close()
            raise
        self.sampler.close()

    def _say_dropped(self, rows: int) -> None:
        if rows and self._job.rank == 0:
            print(f"{rows} rows were dropped: they are longer than policy.max_total_sequence_length allows")

    def run_without_rows(
        self, size: int, step: _Metrics, validate: _Metrics | None, save: SaveData, restore: RestoreData, start: int = 0
    ) -> None:
        """As `run_on`, for a method that makes its own samples, ``size`` a step, and saves those that it holds."""
        end_of_step, resumed = self._resume(restore, validate, size, start)
        total = self._loop.max_num_steps
        with self._sampling(end_of_step):
            self._begin(end_of_step, resumed, total)
            while self.step < total:
                with self._pausable_step(end_of_step, save):
                    metrics = self._step(step, total)
                end_of_step.conclude(self.step, metrics, save, last=self.step == total)

    def _resume(
        self, restore_data: RestoreData, validate: _Metrics | None, size: int, start: int
    ) -> tuple[EndOfStep, Checkpoint | None]:
        job, loop = self._job, self._loop
        saver = Saver(
            Checkpoints(job.dir),
            self._method.checkpointing,
            self.trainer,
            loop.seed,
            self.state,
            job.beat,
            job._time_limit,
            Batching(size),
            series=sum(change.what != TRAINING_DATA for change in Pins.of(job.dir).accepted),
        )
        resumed = saver.resume(restore_data)
        self.step = resumed.step if resumed else start
        self._note_version()
        validation = partial(self._validate, validate) if validate else None
        # A guess for the first validation: each of its rows takes as long as a row in training.
        steps_in_validation = max(1, (loop.max_val_samples or math.inf) / size)
        return EndOfStep(job, loop, saver, self.clock, validation, steps_in_validation), resumed

    def _begin(self, end_of_step: EndOfStep, resumed: Checkpoint | None, total: int) -> None:
        if resumed and self._job.rank == 0:
            total_before = Run(self._job.dir).progress().total
            if change := rate_change(self._method.policy, resumed.step, total_before, total):
                say(f"warning: {change}")
        self._job.rewind(resumed.step if resumed else -1)
        self._job.plan_steps(total)
        end_of_step.begin(self.step, resumed)

    def _step(self, work: _Metrics, total: int) -> dict[str, float]:
        self.step += 1
        self.trainer.schedule(self.step, total)
        with self._performance.step():
            own = {**work(), "lr": self.trainer.learning_rate}
        self._note_version()
        own.setdefault("dropped_rows", 0)
        engines = self.sampler.take_usage() if self._has_sampler else []
        metrics = {f"train/{name}": value for name, value in own.items()} | self._performance.read(engines)
        self._job.log(self.step, metrics)
        return metrics

    def _note_version(self) -> None:
        if self._has_sampler:
            self.sampler.version = self.step

    def _validate(self, work: _Metrics) -> dict[str, float]:
        with self.clock.phase("validation"):
            own = dict(work())
        if self._has_sampler:
            self.sampler.take_usage()  # which is not the next step's
        own.setdefault("dropped_rows", 0)
        seconds = {"perf/validation_s": self.clock.read()["perf/validation_s"]}
        return {f"val/{name}": value for name, value in own.items()} | seconds

    def _next_rows(self, size: int) -> list[Any] | None:
        return self.loader.take(size) if self.step < self._loop.max_num_steps else None

    def _train_on(self, rows: list[_T], step: _Work[_T]) -> dict[str, float]:
        return {**step(rows), "dropped_rows": self.loader.dropped}

    def _validate_on(self, held_out: _Opener[_T], validate: _Work[_T]) -> dict[str, float]:
        loader = held_out()
        rows = loader.take(self._most_val_rows or sys.maxsize)
        return {**validate(rows or []), "dropped_rows": loader.dropped}
