"""Runs train.sh, and carries its reports into the run."""

import json
import os
import sys
import time
from pathlib import Path

import tp
from tp.errors import Interrupted, JobError
from tp.methods.custom.config import SCRIPT, CustomConfig
from tp.process.reaper import kept
from tp.runs.job import Job
from tp.runs.relay import Relay
from tp.runs.run import Run

_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
"""These would tell a framework that the script is a rank, when it is the script that starts the ranks."""


def run(job: Job[CustomConfig]) -> None:
    shared = job.attempt.dir if job.attempt else job.dir
    relay = Relay(job, shared / "reported.jsonl")
    env = _environment(job, shared / f"node{job.rank}") | {"TUNEPLANE_REPORT_FILE": str(shared / "reported.jsonl")}
    told = False
    with kept(["bash", SCRIPT], env, job.context.folder) as script:
        while not script.ended(within=0.5):
            relay.poll()
            if job.stop_requested() and not told:
                told = True
                script.terminate()
    relay.poll()
    if told or (script.returncode and job.stop_requested()):  # Slurm may have told it first
        raise Interrupted
    if script.returncode:
        raise JobError(f"{SCRIPT} exited with status {script.returncode}; see the log")
    _await_other_nodes(job, shared, relay)


def _await_other_nodes(job: Job[CustomConfig], shared: Path, relay: Relay) -> None:
    """The rank that reports may be on a node that finishes later."""
    (shared / f"node{job.rank}.done").touch()
    while job.rank == 0 and sum(name.endswith(".done") for name in os.listdir(shared)) < job.world_size:
        if job.stop_requested():
            raise Interrupted
        relay.poll()
        time.sleep(0.2)
    relay.poll()


def _environment(job: Job[CustomConfig], own: Path) -> dict[str, str]:
    (output := job.dir / "output").mkdir(exist_ok=True)
    own.mkdir(exist_ok=True)
    (own / "config.json").write_text(json.dumps(Run(job.dir).config().values, indent=2) + "\n")
    values = {
        "NODE_RANK": job.rank,
        "MASTER_ADDR": os.environ["MASTER_ADDR"],
        "MASTER_PORT": os.environ["MASTER_PORT"],
        "RUN_ID": job.dir.name,
        "OUT_DIR": output,
        "CONFIG": own / "config.json",
        "INIT_FROM": job.init_from,
        "MODEL": _located(job.config.model, job),
        "TRAIN_DATA": _located(job.config.train_data, job),
        "VALIDATION_DATA": _located(job.config.validation_data, job),
    }
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
    env |= {f"TUNEPLANE_{name}": str(value if value is not None else "") for name, value in values.items()}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(_write_modules(own / "python"))]))
    # So that there is a `python` and a `torchrun` even where no environment was activated.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    return {"PYTHONUNBUFFERED": "1"} | env


def _located(value: str | None, job: Job[CustomConfig]) -> Path | str | None:
    """The script runs in the snapshot, which may have left the file out."""
    return path if value and os.path.exists(path := job.context.locate(value)) else value


def _write_modules(folder: Path) -> Path:
    """Makes ``tp.report`` and ``starforge.report`` importable by any Python, and hides none of the rest of tp."""
    source = Path(tp.__file__).parent
    modules = {
        "tp/__init__.py": f"{(source / '__init__.py').read_text()}\n__path__.append({str(source)!r})\n",
        "tp/report.py": (source / "report.py").read_text(),
        "starforge/__init__.py": "from starforge import report\n",
        "starforge/report.py": "from tp.report import finish, init, log\n",
    }
    for name, text in modules.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
