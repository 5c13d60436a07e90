"""What each node of `tp doctor`'s job finds out about itself, and how the command reads that."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from tp.cluster import toolchain
from tp.cluster.check import Check
from tp.errors import InputError, JobError
from tp.runs.files import Record
from tp.runs.job import Job
from tp.sandbox.command import IMAGE
from tp.sandbox.config import SandboxOptions

_SANDBOX = "sandbox"


class NodeReport(Record):
    """``checks/NODE.json``, written by that node's first rank."""

    needs: tuple[toolchain.Need, ...]


def check_node(job: Job, torch_cuda: str | None) -> None:
    """Before the ranks meet, which they could not without a driver. A CPU needs none of these."""
    if job.local_rank > 0:
        return
    needs = [toolchain.driver(torch_cuda)] if job.device == "cuda" else []
    needs += [toolchain.compiler(), toolchain.python_headers()]
    sandbox = sandbox_need()
    (job.dir / "checks").mkdir(parents=True, exist_ok=True)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    NodeReport(needs=(*needs, sandbox)).write(job.dir / "checks" / f"{node}.json")
    if job.device == "cuda" and (lacking := [need.name for need in needs if not need.met]):
        raise JobError(f"this node is not ready for GPU work: {', '.join(lacking)}")


def sandbox_need() -> toolchain.Need:
    try:
        SandboxOptions()._require_runnable()
    except InputError as error:
        return toolchain.Need(_SANDBOX, False, str(error))
    return toolchain.Need(_SANDBOX, True, f"{'Apptainer' if os.environ.get(IMAGE) else 'bubblewrap'} starts")


def node_checks(run_dir: Path, *, gpu: bool, runs_code: bool = False) -> Iterator[Check]:
    """One for each need, with the nodes that lack it."""
    found: dict[str, dict[str, toolchain.Need]] = {}
    for file in sorted(run_dir.glob("checks/*.json")):
        report = NodeReport.read(file)
        if report is None:
            continue
        for need in report.needs:
            found.setdefault(need.name, {})[file.stem] = need
    for name, by_node in found.items():
        if lacking := [node for node, need in by_node.items() if not need.met]:
            detail = f"on {', '.join(lacking)}: {by_node[lacking[0]].detail}"
            is_needed, who = (runs_code, "a model's code needs") if name == _SANDBOX else (gpu, "GPUs need")
            yield Check(name, "failed", detail) if is_needed else Check(name, "note", f"only {who} it; {detail}")
        else:
            yield Check(name, "ok", f"on {len(by_node)} node(s): {next(iter(by_node.values())).detail}")
