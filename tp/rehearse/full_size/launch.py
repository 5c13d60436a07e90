"""Starts the ranks' process from the command, which loads no torch itself."""

import os
import pickle
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tp.cluster import toolchain
from tp.errors import InputError, JobError
from tp.plan.search import Plan
from tp.process.children import Child
from tp.rehearse.full_size.findings import Findings
from tp.rehearse.full_size.spec import VerifySpec


def verify(plan: Plan) -> Findings:
    if not plan.memory_model.hardware.gpu:
        raise InputError("--verify stands in for GPUs, and this profile has none; try the job with `tp rehearse`")
    for module in ("torch", "megatron", "transformers"):
        if find_spec(module) is None:
            raise InputError(f"--verify needs {module} here; run `pip install 'tp-slurm[train]'`")
    if problem := toolchain.mixed_builds():
        raise InputError(problem)
    spec = VerifySpec.of(plan)
    with tempfile.TemporaryDirectory(prefix="tp-verify-") as name:
        folder = Path(name)
        (folder / "spec").write_bytes(pickle.dumps(spec))
        command = [sys.executable, "-P", "-m", "tp.rehearse.full_size.rank", name]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with (folder / "log").open("wb") as log, Child(command, environment, stdout=log, stderr=log) as child:
            child.wait()
        if child.returncode:
            output = (folder / "log").read_text(errors="replace")
            raise JobError(f"{output}--verify: the trainer failed at full size")
        return Findings(plan, [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in spec.ranks])
