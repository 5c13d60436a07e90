"""The training loop around a method: its engines, its steps, validation, checkpoints and stopping."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from tp.data.energon.config import EnergonData
from tp.data.example import Example
from tp.data.splits import open_data
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.device.rate import peak_rate
from tp.device.weight_sync import WeightSyncGroup
from tp.envs.tasks import blank_data
from tp.inference.engine import Engine, EngineSetup
from tp.inference.pool import PoolSampler, Start, start_pool
from tp.inference.sampler import LocalSampler, Sampler
from tp.loop.agreement import Agreement, Tolerance
from tp.loop.config import LoopConfig, SampledPolicyConfig
from tp.loop.data_loader import DataLoader, DataStream, EncodedRow, Prefetcher
from tp.loop.end_of_step import EndOfStep
from tp.loop.performance import PerformanceMetrics
from tp.loop.placing import place
from tp.loop.saving import Saver
from tp.models import hub
from tp.models.shapes import read_shape
from tp.plan.workload import demand_of
from tp.runs.checkpoints import Checkpoints
from tp.runs.job import Job
from tp.trainer.optimizer import learning_rate
from tp.trainer.stored import stored_weights
from tp.trainer.trainer import Setup, Trainer

_T = TypeVar("_T")
_Work = Callable[[list[_T]], Mapping[str, float]]
_Opener = Callable[[], DataStream[_T]]


class Training:
    """It reads the config's ``policy``, ``data`` and ``checkpointing``. A policy with ``generation`` gets a sampler."""

    sampler: Sampler
    agreement: Agreement
    loader: DataStream[Any]

    def __init__(self, job: Job, loop: LoopConfig, *, reference: bool = False) -> None:
        self._job, self._loop, policy = job, loop, job.config.policy
        self.step = 0
        """The step that is being taken, from 1, or the one that is being validated."""
        self.state: dict[str, Any] = {}
        """A method's own state, as JSON values, the same on all ranks. Checkpoints keep it."""
        job.beat()
        self.clock, colocation, device = Clock(job.beat), Colocation(), world.start(job.device)
        sync_group = WeightSyncGroup(job.rank, job.world_size, job.samplers, device) if job.samplers else None
        folder = hub.fetch_model(policy.model_name, job.context)
        shape, demand = read_shape(folder), replace(demand_of(job.config), reference=reference)
        policy, predicted = place(policy, shape, demand, device, job.samplers)
        dtype = world.precision(policy.precision, device)
        self.bfloat16 = dtype == torch.bfloat16
        self._performance = PerformanceMetrics(job, self.clock, predicted, peak_rate(device, dtype))
        self.tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, job.context)
        data = job.config.data
        if not isinstance(data, EnergonData):  # shards are streamed, and come in through `run_on`
            self._data = open_data(data, job.context, seed=loop.seed) if data else blank_data(loop.max_val_samples)
        world.await_others(job.beat)
        generation = policy.generation if isinstance(policy, SampledPolicyConfig) else None
        if generation:
            setup = EngineSetup(
                model=folder,
                tokenizer=self.tokenizer.folder,
                shape=shape,
                generation=generation,
                length=policy.max_total_sequence_length,
                device=device,
                dtype=dtype,
                adapter=policy.lora_cfg.adapter(shape),
            )
            if sync_group:
                start_pool(sync_group, Start(setup, (policy.tokenizer, policy.model_name, job.context)))
            else:
                engine = Engine(setup, colocation)
        self.trainer = Trainer(
            Setup(
                policy=policy,
                shape=shape,
                weights=stored_weights(folder, job.init_from),
                device=device,
                seed=loop.seed,
                temperature=generation.temperature if generation else 1.0,
                reference=reference,
                offload=bool(generation and generation.offload_optimizer),
                colocation=colocation,
                clock=self.clock,
            )
        )
        if generation:
            dropout = policy.lora_cfg.enabled and policy.lora_cfg.dropout > 0
            tolerance = Tolerance(generation, shape, dtype, self.state)
            self.agreement = Agreement(self.trainer, tolerance, dropout=dropout, pool=sync_group is not None)
        if generation and sync_group:
            self.sampler = PoolSampler(self.trainer, self.tokenizer, setup, self.clock, sync_group)
        elif generation:
            self.sampler = LocalSampler(self.trainer, self.tokenizer, generation, setup.length, self.clock, engine)

    def run(
        self,
        size: int,
        encode: Callable[[Example], _T | None],
        step: _Work[EncodedRow[_T]],
        validate: _Work[EncodedRow[_T]],
        *,
        ahead: int = 0,
    ) -> None:
        """Calls ``step`` with this rank's share of each ``size`` rows, and logs what it returns under ``train/``.

        ``encode`` turns a row into tokens, or into None where it is too long. With ``ahead``, `loader` shows the
        rows of that many later steps.
        """
        data, loop = self._job.config.data, self._loop
        loader = DataLoader(self._data.train, encode, loop.max_num_epochs, loop.seed if data and data.shuffle else None)
        held_out = None if self._data.validation is None else partial(DataLoader, self._data.validation, encode)
        self.run_on(Prefetcher(loader, ahead) if ahead else loader, held_out, size, step, validate)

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
        job, loop = self._job, self._loop
        self.loader = loader
        saver = Saver(
            Checkpoints(job.dir),
            job.config.checkpointing,
            self.trainer,
            loader,
            loop.seed,
            self.state,
            job.beat,
            job._time_limit,
        )
        validation = partial(self._validate, held_out, validate) if held_out else None
        # A guess for the first validation: each of its rows takes as long as a row in training.
        steps_in_validation = max(1, (loop.max_val_samples or math.inf) / size)
        end_of_step = EndOfStep(job, loop, saver, self.clock, validation, steps_in_validation)
        resumed = saver.resume()
        self.step = resumed.step if resumed else start
        total = min(loop.max_num_steps, loader.steps(size))
        job.rewind(resumed.step if resumed else -1)
        job.plan_steps(total)
        end_of_step.begin(self.step, resumed)
        rows = loader.take(size) if self.step < loop.max_num_steps else None
        while rows is not None:
            self.step += 1
            with job._time_limit.timing("step"):
                self.trainer.learning_rate = learning_rate(job.config.policy, self.step, total)
                metrics = self._step(rows, step)
                job.log(self.step, metrics)
                # Looking ahead shows whether this step is the last. A checkpoint has the position from before.
                position = loader.state()
                rows = loader.take(size) if self.step < loop.max_num_steps else None
            end_of_step.conclude(self.step, metrics, position, last=rows is None)
        if loader.dropped and job.rank == 0:
            print(f"{loader.dropped} rows were dropped: they are longer than policy.max_total_sequence_length allows")

    def _step(self, rows: list[_T], step: _Work[_T]) -> dict[str, float]:
        with self._performance.step():
            metrics = {**step(rows), "lr": self.trainer.learning_rate, "dropped_rows": self.loader.dropped}
        return {f"train/{name}": value for name, value in metrics.items()} | self._performance.read()

    def _validate(self, held_out: _Opener[_T], validate: _Work[_T]) -> dict[str, float]:
        loader = held_out()
        with self.clock.phase("validation"):
            metrics = {**validate(loader.take(self._loop.max_val_samples or sys.maxsize) or [])}
        seconds = {"perf/validation_s": self.clock.read()["perf/validation_s"]}
        return {f"val/{name}": value for name, value in (metrics | {"dropped_rows": loader.dropped}).items()} | seconds
