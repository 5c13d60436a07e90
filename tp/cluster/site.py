"""The keys of a profile file. Every value is checked here, so none can add an sbatch option or a command."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict

from tp.cluster.durations import parse_duration
from tp.config.node import Node
from tp.config.schema import Section, setting
from tp.config.secrets import SECRET_NAME

_OWN_OPTIONS = {
    **dict.fromkeys(["partition", "account", "qos", "time", "constraint", "gres"]),
    **dict.fromkeys(
        ["nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-task"], "the count in --profile NAME:COUNT"
    ),
    **dict.fromkeys(["cpus-per-task", "cpus-per-gpu"], "the key cpus_per_device"),
    **dict.fromkeys(["mem-per-cpu", "mem-per-gpu"], "the keys memory_per_device and memory_option"),
    "gpus-per-node": "the key gpu_option",
    "signal": "the key warning",
    "array": "`tp sweep`",
    **dict.fromkeys(
        ["output", "error", "open-mode", "chdir", "wrap", "wait", "parsable", "quiet"], "a template of your own"
    ),
}


def _matching(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {form}")
        return text

    return AfterValidator(check)


def _passing(check: Callable[[str], object]) -> AfterValidator:
    def keep(text: str) -> str:
        check(text)
        return text

    return AfterValidator(keep)


def _not_ours(option: str) -> None:
    name = option[2:].partition("=")[0]
    if name in _OWN_OPTIONS:
        raise ValueError(f"tp sets --{name} itself; use {_OWN_OPTIONS[name] or f'the key {name}'}")


def _not_secret(name: str) -> None:
    if SECRET_NAME.search(name):
        raise ValueError(f"{name} would be written into the job's script; export it in your shell, which jobs inherit")


def names_clusters(option: str) -> bool:
    return option.startswith(("--clusters=", "--cluster="))


def mebibytes(size: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(I?B)?", size.upper())
    if not match or float(match[1]) == 0:
        raise ValueError(f"{size!r} is not a size such as 4000M or 200G")
    return max(1, int(float(match[1]) * 1024 ** "MGT".index(match[2])))


Name = Annotated[str, _matching(r"\w[\w.,:@+/-]*", "a Slurm name; use letters, digits and _ . , : @ + / -")]
Duration = Annotated[str, _passing(parse_duration)]
Line = Annotated[str, _matching(r"[^\x00-\x1f\x7f]+", "one line of text")]
Option = Annotated[str, _matching(r"--[a-z][a-z-]*(=[^\x00-\x1f\x7f]+)?", "one option, as --name or --name=value")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of an environment variable"), _passing(_not_secret)]


class Container(Section):
    runtime: Literal["pyxis", "apptainer", "singularity"] = setting(..., "What starts the container.")
    image: Line = setting(..., "The image. It must have tp installed, with the extra `train`.")
    mounts: list[Line] = setting([], "More folders to mount, as PATH or FROM:TO.")


class Site(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    inherits: str | None = setting(None, "The profile whose keys this one starts from.")
    description: str = setting("", "Shown by `tp profiles`.")
    scheduler: Literal["slurm", "local"] = setting("slurm", "With `local` the job starts here, without sbatch.")
    device: Literal["cuda", "cpu", "auto"] = setting(
        "cuda", "`auto`, for a local profile, takes GPUs if there are any."
    )
    devices_per_node: int = setting(8, "GPUs, or CPU ranks, on one node.", ge=1, le=1024)
    device_memory_gib: float | None = setting(None, "A GPU's memory. A job fails on cards with clearly less.", gt=0)
    gres: Name = setting("gpu", "What Slurm calls the GPUs, without a count: `gpu` or `gpu:h200`.")
    gpu_option: Literal["gres", "gpus-per-node", "none"] = setting(
        "gres", "The sbatch option that asks for them: `gres`, `gpus-per-node`, or `none` where nodes come whole."
    )
    cpus_per_device: int | None = setting(None, "CPUs for each rank; null is the site's default.", ge=1)
    memory_per_device: Annotated[str, _passing(mebibytes)] | None = setting(None, "RAM for each rank, such as 200G.")
    memory_option: Literal["mem", "mem-per-cpu", "mem-per-gpu", "none"] = setting(
        "mem", "The sbatch option that asks for it: `mem`, `mem-per-cpu`, `mem-per-gpu` or `none`."
    )
    clusters: Name | None = setting(None, "The cluster to submit to, or several with commas between.")
    partition: Name | None = setting(None, "Slurm's partition, or several with commas between; null names none.")
    account: Name | None = setting(None, "The account to charge.")
    qos: Name | None = setting(None, "The quality of service.")
    constraint: Line | None = setting(None, "Features that the nodes must have.")
    time: Duration | None = setting(None, "The time limit of one attempt, after which the run requeues.")
    warning: Duration = setting(
        "5m", "No step begins this close to the time limit. At most a quarter of the limit is used."
    )
    hang_timeout: Duration | None = setting("30m", "A rank that is silent for this long ends the job; null never.")
    max_restarts: int = setting(3, "Most restarts in a row without a new checkpoint.", ge=0)
    sbatch: list[Annotated[Option, _passing(_not_ours)]] = setting([], "More sbatch options.")
    srun: list[Option] = setting([], "More srun options.")
    setup: list[str] = setting(
        [], "Shell lines that run first, such as `module load cuda`. One that fails ends the job."
    )
    env: dict[Variable, str] = setting({}, "Environment variables, as plain text.")
    python: Line | None = setting(None, "The Python of the ranks; null is the one that runs `tp submit`.")
    supervisor_python: Line | None = setting(
        None, "The Python of the job's supervisor; null is that of the ranks or, with `container`, of `tp submit`."
    )
    container: Container | None = setting(None, "Run the ranks in a container.")
    sandbox_image: Line | None = setting(
        None, "An Apptainer image with python3, for the model's code; null is bubblewrap."
    )
    sandbox_mounts: list[Line] = setting([], "More folders that the model's code may read, such as Python's libraries.")
    template: Annotated[str, _matching(r"\w[\w.-]*", "a file's name")] | None = setting(
        None, "Another template from sbatch_templates/."
    )
    config: Node | None = setting(None, "Experiment settings for this hardware, above config.yaml and below --set.")

    @property
    def variables(self) -> dict[str, str]:
        """``env``, and those by which a job learns of its sandbox."""
        own = {"TP_SANDBOX_IMAGE": self.sandbox_image, "TP_SANDBOX_MOUNTS": ":".join(self.sandbox_mounts)}
        return self.env | {name: value for name, value in own.items() if value}

    @property
    def named_clusters(self) -> str | None:
        """From the key, or else from an option under ``sbatch``."""
        listed = [option.partition("=")[2] for option in self.sbatch if names_clusters(option)]
        return self.clusters or (listed[-1] if listed else None)
