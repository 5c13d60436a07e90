"""The rehearsal's first process: ``python -m tp.rehearse.stage SCRATCH``.

Importing the engines is most of a start. So it imports them once, while the quick checks run, and forks the ranks.
"""

import os
import random
import shutil
import signal
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tp.errors import InputError, JobError
from tp.extend.loading import load
from tp.lab.resolve import resolve_on_node
from tp.loop.config import SampledPolicyConfig
from tp.models.shapes import read_shape
from tp.node.placement import reserve_port
from tp.node.worker import explain
from tp.rehearse import phases
from tp.rehearse.report import CORES, ReportLine, Scratch

# A GPU install has these, and the engines use what they can import. Without a driver that fails.
GPU_ONLY = ("triton", "transformer_engine", "apex", "flash_attn", "flashinfer", "fla", "causal_conv1d", "mamba_ssm")
_VLLM = ("tp.device.vllm_cpu", "vllm.entrypoints.llm", "vllm.v1.engine.llm_engine", "vllm.v1.core.sched.scheduler")
_Act = Callable[[], Iterable[ReportLine]]


def main(scratch: Scratch) -> None:
    cores = sorted(os.sched_getaffinity(0))  # drawn, so that a login node's users do not all take the first two
    os.sched_setaffinity(0, random.sample(cores, min(CORES, len(cores))))
    absent: dict[str, Any] = dict.fromkeys(GPU_ONLY)
    sys.modules.update(absent)
    signal.signal(signal.SIGTERM, lambda *_: _strike(scratch))
    _perform(scratch, "start", partial(_direct, scratch))


def _direct(scratch: Scratch) -> Iterable[ReportLine]:
    preparing = _fork(scratch, "checks", partial(phases.prepare, scratch))
    resolved = resolve_on_node(scratch.snapshot, scratch.spec.inputs, checks=False)
    samples = isinstance(resolved.config.policy, SampledPolicyConfig)
    _import_engines(resolved.recipe.run, samples)
    _await([preparing])
    if samples:
        from tp.device import vllm

        vllm.engine_options("cpu", scratch.model, read_shape(scratch.model), 2)  # imports the model's class
    for step in (1, 2):
        with reserve_port() as holder:
            train = partial(phases.train, scratch, step, holder.getsockname()[1])
            _await([_fork(scratch, f"step {step}", partial(train, rank)) for rank in range(scratch.spec.ranks)])
    _await([_fork(scratch, "export", partial(phases.export, scratch))])
    return ()


def _import_engines(entry: str, samples: bool) -> None:
    try:
        from tp.device import vllm

        vllm.prepare_environment("cpu")
        load(entry)
        if samples:
            for module in _VLLM:
                import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "megatron", "vllm", "transformers"):
            raise
        raise InputError(f"a rehearsal needs {error.name} here; run `pip install 'tp-slurm[train]'`") from None


def _fork(scratch: Scratch, name: str, phase: _Act) -> int:
    child = os.fork()
    if not child:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _perform(scratch, name, phase)
    return child


def _perform(scratch: Scratch, name: str, phase: _Act) -> None:
    """Never returns. The command ends all processes at the first failure that it reads."""
    try:
        for entry in phase():
            scratch.tell(entry)
    except BaseException as error:
        message, trace = explain(error)
        bad_input = isinstance(error, InputError)
        scratch.tell(ReportLine(check=name, status="failed", detail=message, traceback=trace, bad_input=bad_input))
        os._exit(1)
    os._exit(0)


def _await(children: list[int]) -> None:
    while children:
        child, status = os.wait()
        if child in children:
            children.remove(child)
            if code := os.waitstatus_to_exitcode(status):
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                raise JobError(f"one of the rehearsal's processes {how}")


def _strike(scratch: Scratch) -> None:
    """The command was killed, so nobody else will clear up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    shutil.rmtree(scratch.dir, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])))
