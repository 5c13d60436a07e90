"""The records of a run. Each names its one writer. Times are seconds since the epoch."""

from typing import Any, Literal

from pydantic import Field

from tp.runs.files import Part, Record
from tp.runs.forecast import RunForecast


class Unconfirmed(Part):
    """How to find a job whose sbatch got no answer."""

    mark: str
    """A part of the path of the script that was sent."""
    clusters: str | None = None
    index: int | None = None
    """In its array."""


class Launch(Part):
    """One `tp submit` or `tp job resume`: a Slurm job, or a process on some machine."""

    time: float
    user: str
    profile: str
    """As typed, with its count: ``h200:16``."""
    device: Literal["cuda", "cpu"]
    nodes: int
    devices_per_node: int
    per_node: bool = False
    """Whether a node has one rank, with all its devices."""
    device_memory_gib: float | None = None
    hang_timeout: int | None = None
    warning: int = 300
    max_restarts: int = 3
    inputs: dict[str, Any] = Field(default={})
    """What the resolver needs besides the snapshot: the overrides, earlier launches' included, and the profile."""
    plan: dict[str, Any] | None = None
    """The planner's ``choice`` for what was ``auto``, with its ``layout`` and ``memory_gib``. Every attempt uses it."""
    forecast: RunForecast | None = None
    exported: tuple[str, ...] = ()
    """The names in the profile's ``env``."""
    site: dict[str, str] = Field(default={})
    """The ``--time``, ``--partition``, ``--account`` and SLURM_CLUSTERS that were given, which a resume keeps."""
    local: bool = False
    """Whether it was started without sbatch."""
    trace: bool = False
    job: str | None = None
    """Slurm's id, such as ``81`` or ``81_3``. Where the site forbids requeueing, it changes with each attempt."""
    cluster: str | None = None
    """The job's, where it was sent to a named one."""
    unconfirmed: Unconfirmed | None = None
    host: str | None = None
    pid: int | None = None

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def ranks(self) -> int:
        return self.nodes if self.per_node else self.devices

    def overrides_since(self, earlier: "Launch") -> list[str]:
        """Those that resumes have added after that launch."""
        overrides: list[str] = self.inputs.get("overrides", [])
        return overrides[len(earlier.inputs.get("overrides", [])) :]


class Origin(Part):
    """The checkpoint that a run starts from."""

    dir: str
    step: str


class EarlyStop(Part):
    first_rung: int | None = None
    factor: int = 2


class RunRecord(Record):
    """``run.json``, written by the command that submits. While the job runs, only its supervisor changes it."""

    experiment: str
    method: str
    project: str
    created: float
    objective: str
    maximize: bool
    entry: str | None = None
    """For a job that has no experiment, the function that each rank calls."""
    commit: str | None = None
    sweep: str | None = None
    varied: dict[str, str] = Field(default={})
    """The swept keys, with this run's values as typed."""
    init_from: Origin | None = None
    launches: tuple[Launch, ...] = ()


class ConfigRecord(Record):
    """``config.json``, written by the command that submits. References such as ``${oc.env:X}`` are kept as typed."""

    values: dict[str, Any]
    origins: dict[str, str] = Field(default={})


class SweepRecord(Record):
    """``sweep.json``, written by the command that submits."""

    runs: tuple[str, ...]
    max_parallel: int | None = None
    early_stop: EarlyStop | None = None


Outcome = Literal["completed", "failed", "stopped", "pruned", "requeued", "terminated"]
"""``pruned`` is an early stop. ``terminated`` is a SIGTERM, whose cause only Slurm can tell."""


class Attempt(Part):
    """One start on the nodes. A requeue makes another."""

    launch: int
    """An index into `RunRecord.launches`."""
    started: float
    nodes: str
    checkpoint: int | None = None
    """The step that it started from."""
    ended: float | None = None
    outcome: Outcome | None = None
    reason: str = ""


class History(Record):
    """``history.json``, written by the supervisor."""

    attempts: tuple[Attempt, ...] = ()


class Alert(Part):
    """A sign that the run is going wrong."""

    kind: str
    finding: str
    advice: str

    def in_words(self, run: str) -> str:
        return f"{self.finding}; {self.advice.replace(' RUN ', f' {run} ')}"


class Progress(Record):
    """``progress.json``, written by rank 0, so that a list of runs need not read their metrics."""

    step: int | None = None
    total: int | None = None
    step_seconds: float | None = None
    latest: dict[str, float | None] = Field(default={})
    """The last value of each metric."""
    alerts: tuple[Alert, ...] | None = None
    """Those that hold now. None where an older tp wrote the record."""

    @property
    def seconds_left(self) -> float | None:
        if self.step is None or self.total is None or self.step_seconds is None:
            return None
        return max(0, self.total - self.step) * self.step_seconds


class Failure(Record):
    """``attempts/N/failure.RANK.json``, written by that rank."""

    rank: int
    node: str
    time: float
    message: str
    traceback: str = ""
    hung: bool = False
