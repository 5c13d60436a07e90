"""Hands a script to Slurm, through submitit."""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmExecutor

from tp.cluster import slurm
from tp.cluster.patience import Patience, for_seconds, patiently, tries
from tp.cluster.refusals import advice
from tp.cluster.slurm import JobId, SlurmError
from tp.errors import InputError, JobError

_INHERITED = re.compile(r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT)_.*|TP_(ATTEMPT|LOCAL_RANK|PULSE)")
_CONNECTION = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "wckey")
_CLUSTERS = re.compile(r"^(?:#SBATCH\s+)?(?:--clusters?[= ]|-M\s*)([\w.,-]+)", re.MULTILINE)
_NEVER_SENT = re.compile(r"connect failure|configuration (file|source)")

_PATIENCE = 120
"""Seconds for which a command on the login node waits for a busy controller."""
_BACKLOG = 3
"""Seconds in which a controller that answers again works off the requests that it had taken before."""


class NoAnswer(JobError):
    """The job may be in the queue. `slurm.find_marked` tells, once Slurm answers again."""

    def __init__(self, words: str, mark: str, clusters: str | None) -> None:
        super().__init__(f"Slurm has not said whether it queued the job ({words})")
        self.mark = mark
        self.clusters = clusters


def _command(script: str, directory: str | None = None) -> list[str]:
    """Variables of an enclosing job break the new one, and SBATCH_* would beat the script's own lines."""
    kept = _CONNECTION | {f"SBATCH_{name.upper()}" for name in _DEFAULTS if f"#SBATCH --{name}=" not in script}
    unset = [f"--unset={name}" for name in os.environ if _INHERITED.fullmatch(name) and name not in kept]
    move = [f"--chdir={directory}"] if directory else []
    return ["env", *unset, *move, "sbatch"]


class _Executor(SlurmExecutor):
    """submitit has no public way to submit a whole script."""

    def __init__(self, folder: str, script: str, options: Sequence[str] = (), directory: str | None = None) -> None:
        super().__init__(folder)
        self._script = script
        self._options = options
        self._directory = directory
        self._cluster: str | None = None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self._script

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*_command(self._script, self._directory), *self._options, str(submission_file_path)]

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        """submitit drops the end of "Submitted batch job 81 on cluster alps"."""
        if match := re.search(r"job \d+ on cluster (\S+)", os.fsdecode(string)):
            self._cluster = match[1]
        return super()._get_job_id_from_submission_command(string)

    def send(self) -> JobId:
        with contextlib.redirect_stderr(io.StringIO()):
            number = self._submit_command(self._script).job_id
        return JobId(number, self._cluster)


@dataclass(frozen=True)
class Forecast:
    start: str | None = None
    moment: float | None = None
    """The same, in seconds since the epoch."""
    refusal: str = ""

    @property
    def warnings(self) -> list[str]:
        fix = "check the time limit and the number of nodes against `sinfo`"
        warning = f"warning: Slurm has queued it, but sees no way to start it ({self.refusal}); {fix}"
        return [warning] if self.refusal else []


def forecast(script: str) -> Forecast:
    """What Slurm would do with this script now. Some sites queue a job that exceeds a limit, and never start it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, subprocess.SubprocessError):
        (file := Path(folder, "job.sbatch")).write_text(script)
        command = [*_command(script), "--test-only", str(file)]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stderr
        if match := re.search(r"to start at (\d{4}-\d\d-\d\d)T(\d\d:\d\d)(:\d\d)?", answer):
            start = f"{match[1]} {match[2]}"
            return Forecast(start, datetime.fromisoformat(start + (match[3] or "")).timestamp())
        if (match := re.search(r"allocation failure: (.*)", answer)) and not slurm.BUSY.search(answer):
            return Forecast(refusal=match[1])
    return Forecast()


def sbatch(
    script: str, options: Sequence[str] = (), patience: Patience | None = None, directory: str | None = None
) -> str:
    """The job, as `JobId.parse` reads it. ``options`` beat the script's own, and ``directory`` is where it starts."""
    patience = patience or for_seconds(_PATIENCE)
    clusters = next(reversed(_CLUSTERS.findall("\n".join([script, *options]))), None)
    # Slurm remembers the path of a job's script, so the folder's name tells this job from all others.
    mark = f"tp-{uuid.uuid4().hex}"
    # submitit's folder gets nothing but a copy of the script, and it would read %j in a run's path as a pattern.
    with tempfile.TemporaryDirectory(prefix=mark) as folder:
        for number in tries(patience):
            try:
                return str(_Executor(folder, script, options, directory).send())
            except (FailedJobError, FailedSubmissionError) as error:
                words = _words(error)
            if words and not slurm.BUSY.search(words):
                break
            if number == 0:
                print(f"Slurm does not answer ({words or 'sbatch was ended'}); waiting for it", file=sys.stderr)
            if not _NEVER_SENT.search(words) and (job := _arrived(mark, clusters, patience, words)):
                return str(job)
    if not words or slurm.BUSY.search(words) or _NEVER_SENT.search(words):
        raise JobError(f"Slurm does not answer: {words or 'sbatch was ended'}; try again when `squeue` works")
    raise InputError(f"Slurm refused the job: {words}; {advice(words)}")


def _words(error: Exception) -> str:
    lines = (re.sub(r"^sbatch: (error: )?", "", line) for line in str(error).splitlines() if line)
    return "; ".join(lines).replace("Batch job submission failed: ", "")


def _arrived(mark: str, clusters: str | None, patience: Patience, words: str) -> JobId | None:
    """A controller often queues a job whose sbatch has given up waiting for the answer."""

    def look() -> JobId | None:
        return patiently(lambda: slurm.find_marked(mark, slurm.current_user(), clusters), patience)

    try:
        if job := look():
            return job
        time.sleep(_BACKLOG)
        return look()
    except (SlurmError, KeyboardInterrupt):
        raise NoAnswer(words, mark, clusters) from None
