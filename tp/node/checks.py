"""What each node of `tp doctor`'s job finds out about itself, and how the command reads that."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from tp.cluster import toolchain
from tp.cluster.check import Check
from tp.errors import JobError
from tp.runs.files import Record
from tp.runs.job import Job


class NodeReport(Record):
    """``checks/NODE.json``, written by that node's first rank."""

    needs: tuple[toolchain.Need, ...]


def check_node(job: Job, torch_cuda: str | None) -> None:
    """Before the ranks meet, which they could not without a driver. A CPU needs none of these."""
    if job.local_rank > 0:
        return
    needs = [toolchain.driver(torch_cuda)] if job.device == "cuda" else []
    needs += [toolchain.compiler(), toolchain.python_headers()]
    (job.dir / "checks").mkdir(parents=True, exist_ok=True)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    NodeReport(needs=tuple(needs)).write(job.dir / "checks" / f"{node}.json")
    if job.device == "cuda" and (lacking := [need.name for need in needs if not need.met]):
        raise JobError(f"this node is not ready for GPU work: {', '.join(lacking)}")


def node_checks(run_dir: Path, *, gpu: bool) -> Iterator[Check]:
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
            yield Check(name, "failed", detail) if gpu else Check(name, "note", f"only GPUs need it; {detail}")
        else:
            yield Check(name, "ok", f"on {len(by_node)} node(s): {next(iter(by_node.values())).detail}")
