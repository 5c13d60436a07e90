"""Questions to Slurm, in output formats that are the same across its versions."""

import os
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


class SlurmError(JobError):
    """A Slurm command is missing, failed, or did not answer."""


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


def call(*command: str, timeout: float = 60) -> str:
    # A user's own defaults, such as SQUEUE_PARTITION or SCANCEL_INTERACTIVE, would hide jobs or ask questions.
    prefixes = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
    env = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    env["SLURM_BITSTR_LEN"] = "0"  # or else long lists of array indices are cut short
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, env=env)
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH; run this on a login node of the cluster") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {timeout:g} s; try again when Slurm is back") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def queued(users: Collection[str]) -> dict[str, SlurmJob]:
    """The jobs that the controller still knows, by id. Asking by id would fail once one has aged out."""
    text = call("squeue", "-h", "-a", "-r", "-t", "all", "-u", ",".join(sorted(users)), "-o", "%i|%T|%S|%r")
    rows = (line.split("|", 3) for line in text.splitlines() if line.count("|") >= 3)
    return {job: SlurmJob(state, reason, start if start[:1].isdigit() else "") for job, state, start, reason in rows}


def accounted(jobs: Collection[str]) -> dict[str, SlurmJob]:
    """How these jobs ended; empty where the site keeps no accounts."""
    arrays = sorted({job.partition("_")[0] for job in jobs})
    try:
        text = call("sacct", "-nXP", "-j", ",".join(arrays), "-o", "JobID,State")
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
    text = call("scontrol", "show", "job", "-o", job, timeout=20)
    limit = seconds(_field(text, "TimeLimit"))
    spent = seconds(_field(text, "RunTime"))
    left = None if limit is None or spent is None else limit - spent
    preempted = _field(text, "PreemptTime")[:1].isdigit()
    if preempted:  # the grace time has moved the end forward
        left = _until(_field(text, "EndTime"))
    return Allocation(_field(text, "JobState"), _field(text, "Reason"), limit, left, preempted)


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
    return address(names[0]), address(names[-1])


def max_array_size() -> int:
    text = call("scontrol", "show", "config")
    limits = [_field(text, "MaxArraySize"), *re.findall(r"max_array_tasks=(\d+)", text)]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=1001)
