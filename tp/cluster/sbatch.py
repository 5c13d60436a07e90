"""Hands a script to Slurm, through submitit."""

import contextlib
import io
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmExecutor

from tp.errors import InputError, JobError

_INHERITED = re.compile(r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT)_.*|TP_(ATTEMPT|LOCAL_RANK|PULSE)")
_CONNECTION = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "wckey")

_ADVICE = {
    "invalid partition": "give --partition, or set partition in the profile; `sinfo -s` lists them",
    "no partition specified": "give --partition, or set partition in the profile; `sinfo -s` lists them",
    "account": "give --account, or set account in the profile",
    "time limit": "give a shorter --time; the run requeues itself when it is up",
    "qos": "check qos in the profile, and your limits with `sacctmgr show qos`",
    "dependency": "the job to follow has left the queue; submit without --after",
    "option": "check the list under sbatch in the profile",
}


class _Executor(SlurmExecutor):
    """submitit has no public way to submit a whole script."""

    def __init__(self, folder: str, script: str) -> None:
        super().__init__(folder)
        self._script = script

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self._script

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # Variables of an enclosing job break the new one, and SBATCH_* would beat the script's own lines.
        kept = _CONNECTION | {
            f"SBATCH_{name.upper()}" for name in _DEFAULTS if f"#SBATCH --{name}=" not in self._script
        }
        unset = [f"--unset={name}" for name in os.environ if _INHERITED.fullmatch(name) and name not in kept]
        return ["env", *unset, "sbatch", str(submission_file_path)]

    def send(self) -> str:
        return self._submit_command(self._script).job_id


@dataclass(frozen=True)
class Forecast:
    start: str | None = None
    warnings: list[str] = field(default_factory=list)


def forecast(script: str) -> Forecast:
    """What Slurm would do with this script now. Some sites queue a job that exceeds a limit, and never start it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, subprocess.SubprocessError):
        (file := Path(folder, "job.sbatch")).write_text(script)
        *command, _ = _Executor(folder, script)._make_submission_command(file)
        answer = subprocess.run([*command, "--test-only", file], capture_output=True, text=True, timeout=10).stderr
        if match := re.search(r"to start at (\d{4}-\d\d-\d\d)T(\d\d:\d\d)", answer):
            return Forecast(start=f"{match[1]} {match[2]}")
        if match := re.search(r"allocation failure: (.*)", answer):
            fix = "check the time limit and the number of nodes against `sinfo`"
            return Forecast(warnings=[f"warning: Slurm has queued it, but sees no way to start it ({match[1]}); {fix}"])
    return Forecast()


def sbatch(script: str) -> str:
    """The job's id."""
    # submitit's folder gets nothing but a copy of the script, and it would read %j in a run's path as a pattern.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _Executor(folder, script).send()
        except (FailedJobError, FailedSubmissionError) as error:
            words = "; ".join(re.sub(r"^sbatch: (error: )?", "", line) for line in str(error).splitlines() if line)
    words = words.replace("Batch job submission failed: ", "")
    if re.search("Unable to contact|timed out|configuration (file|source)|Socket", words):
        raise JobError(f"Slurm does not answer: {words}; try again when `squeue` works")
    fallback = "`tp profiles detect` writes profiles that fit this cluster"
    advice = next((text for sign, text in _ADVICE.items() if sign in words.lower()), fallback)
    raise InputError(f"Slurm refused the job: {words}; {advice}")
