"""Questions to Slurm, in output formats that are the same across its versions."""

import os
import pwd
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from tp.errors import JobError

_OVER = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}

BUSY = re.compile(
    "Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|Unexpected message received"
    "|Unexpected missing socket|Message (send|receive) failure|Communication (connection|shutdown) failure"
    "|in standby mode|Resource temporarily unavailable|Connection (timed out|reset by peer)"
)
"""What Slurm's commands say when the controller is overloaded, restarting or failing over."""


class SlurmError(JobError):
    """A Slurm command is missing, failed, or did not answer."""


class SlurmBusy(SlurmError):
    """It did not answer, and may later. It may still carry out what it was asked."""


@dataclass(frozen=True)
class JobId:
    """Each cluster counts its own jobs."""

    number: str
    cluster: str | None = None
    """None for the cluster that Slurm's commands talk to by default."""

    @classmethod
    def parse(cls, text: str) -> "JobId":
        """``81`` or ``81;alps``, as `sbatch --parsable` prints it."""
        number, _, cluster = text.partition(";")
        return cls(number, cluster or None)

    def __str__(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number

    def element(self, index: int | None) -> str:
        return self.number if index is None else f"{self.number}_{index}"


@dataclass(frozen=True)
class SlurmJob:
    state: str
    reason: str = ""
    start: str = ""
    """When a waiting job is expected to start, where Slurm has an estimate."""

    @property
    def over(self) -> bool:
        return self.state in _OVER


@dataclass(frozen=True)
class Allocation:
    """A running job, seen from inside."""

    state: str
    reason: str
    limit: int | None
    left: int | None
    preempted: bool
    requeueable: bool = True

    @classmethod
    def parse(cls, text: str) -> "Allocation":
        """From `scontrol show job`."""
        limit = seconds(_field(text, "TimeLimit"))
        spent = seconds(_field(text, "RunTime"))
        left = None if limit is None or spent is None else limit - spent
        preempted = _field(text, "PreemptTime")[:1].isdigit()
        if preempted:  # the grace time has moved the end forward
            left = _until(_field(text, "EndTime"))
        requeueable = _field(text, "Requeue") != "0"
        return cls(_field(text, "JobState"), _field(text, "Reason"), limit, left, preempted, requeueable)

    @property
    def timed_out(self) -> bool:
        return self.reason == "TimeLimit" and not self.preempted


class Question:
    """A Slurm command that has been started, for a caller that has other things to watch meanwhile."""

    def __init__(self, *command: str) -> None:
        self._name = command[0]
        # A user's own defaults, such as SQUEUE_PARTITION or SCANCEL_INTERACTIVE, would hide jobs or ask questions.
        hidden = ["SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT"]
        if self._name != "sinfo":  # a job is on the cluster that it was sent to, whatever the variable says now
            hidden.append("SLURM_CLUSTERS")
        env = {name: value for name, value in os.environ.items() if not name.startswith(tuple(hidden))}
        env["SLURM_BITSTR_LEN"] = "0"  # or else long lists of array indices are cut short
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, errors="replace", env=env)
        except FileNotFoundError:
            raise SlurmError(f"{self._name} is not on PATH; run this on a login node of the cluster") from None

    def answer(self, within: float) -> str | None:
        """None while it has not come."""
        try:
            output, errors = self._process.communicate(timeout=within)
        except subprocess.TimeoutExpired:
            return None
        code = self._process.returncode
        if code < 0:  # Slurm's signals to a job reach the commands that the job runs
            raise SlurmBusy(f"{self._name} was ended by signal {-code}")
        if code:
            kind = SlurmBusy if BUSY.search(errors) else SlurmError
            raise kind(f"{self._name} failed: {' '.join(errors.split())}")
        return output

    def drop(self) -> None:
        with self._process:
            self._process.kill()


def call(*command: str, timeout: float = 60) -> str:
    question = Question(*command)
    try:
        answer = question.answer(within=timeout)
    finally:
        question.drop()
    if answer is None:
        raise SlurmBusy(f"{command[0]} gave no answer in {timeout:g} s; try again when Slurm is back")
    return answer


def on(cluster: str | None) -> list[str]:
    """The option that sends a command to that cluster."""
    return [f"--clusters={cluster}"] if cluster else []


def current_user() -> str:
    """For `squeue -u`. $USER can be another's after su."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def queued(users: Collection[str], cluster: str | None = None) -> dict[str, SlurmJob]:
    """The jobs that the controller still knows, by id. Asking by id would fail once one has aged out."""
    whose = ",".join(sorted(users))
    text = call("squeue", *on(cluster), "-h", "-a", "-r", "-t", "all", "-u", whose, "-o", "%i|%T|%S|%r")
    rows = (line.split("|", 3) for line in text.splitlines() if line.count("|") >= 3)
    return {job: SlurmJob(state, reason, start if start[:1].isdigit() else "") for job, state, start, reason in rows}


def find_marked(mark: str, user: str, clusters: str | None) -> JobId | None:
    """The job whose script had this mark in its path when it was submitted."""
    columns = "ArrayJobID:|,Cluster:|,Command:"
    text = call("squeue", *on(clusters), "-h", "-a", "-t", "all", "-u", user, "-O", columns)
    for number, cluster, script in re.findall(r"^(\d+) *\|([^|\n]*)\|(.*)$", text, re.MULTILINE):
        if mark in script:
            return JobId(number, cluster.strip() if clusters else None)
    return None


def cancel(jobs: Collection[str], cluster: str | None = None) -> None:
    call("scancel", *on(cluster), "--quiet", *jobs)


def accounted(jobs: Collection[str], cluster: str | None = None) -> dict[str, SlurmJob]:
    """How these jobs ended; empty where the site keeps no accounts."""
    arrays = sorted({job.partition("_")[0] for job in jobs})
    try:
        text = call("sacct", *on(cluster), "-nXP", "-j", ",".join(arrays), "-o", "JobID,State")
    except SlurmError:
        return {}
    rows = re.findall(r"^([^|\n]+)\|(\w+)", text, re.MULTILINE)  # the state may go on: CANCELLED by 0
    return {job: SlurmJob(state) for name, state in rows if state in _OVER for job in _elements(name)}


def _elements(name: str) -> list[str]:
    """Elements that never started share a row: ``81_[2-4,7%2]``."""
    match = re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", name)
    if not match:
        return [name]
    spans = (span.split("-") for span in match[2].split(","))
    return [f"{match[1]}_{index}" for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]


def _field(text: str, name: str) -> str:
    match = re.search(rf"(?:^|\s){name} *= *(\S*)", text)
    return match[1] if match else ""


def seconds(text: str) -> int | None:
    """Slurm's ``[days-][hours:]minutes:seconds``; None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    return sum(int(count or 0) * unit for count, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def allocation(job: str) -> Allocation:
    return Allocation.parse(call("scontrol", "show", "job", "-o", job))


def ask_allocation(job: str) -> Question:
    return Question("scontrol", "show", "job", "-o", job)


def _until(moment: str) -> int | None:
    try:
        return int((datetime.fromisoformat(moment) - datetime.now()).total_seconds())
    except ValueError:
        return None


def address(node: str) -> str:
    """Where a node is reached. Its name need not resolve."""
    return _field(call("scontrol", "show", "node", "-o", node), "NodeAddr") or node


def end_addresses(nodes: str) -> tuple[str, str]:
    """Those of the first and the last of these nodes."""
    names = call("scontrol", "show", "hostnames", nodes).split()
    first = address(names[0])
    return first, address(names[-1]) if len(names) > 1 else first


def default_cluster() -> str:
    return _field(call("scontrol", "show", "config"), "ClusterName")


def max_array_size(*clusters: str) -> int:
    """The size that each of these clusters takes, or else the default one."""
    texts = [call("scontrol", *on(cluster), "show", "config") for cluster in clusters or ("",)]
    limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", "\n".join(texts))
    return min(map(int, limits), default=1001)
