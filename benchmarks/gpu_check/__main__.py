"""Runs the parts in turn, each in a process of its own and within its time, and writes one report."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.gpu_check.parts import PARTS, Part
from benchmarks.gpu_check.report import Outcome, render
from tp.cluster.gpus import visible_gpus

ROOT = Path(__file__).parents[2]
_GRACE = 5
"""Seconds for a part that is out of time to say how far it came."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but the last")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=480, help="for all parts together; default: %(default)s")
    parser.add_argument("--miniature", action="store_true", help="run it on the CPU, with a tiny model")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if not (options.miniature or visible_gpus()):
        parser.error("there is no NVIDIA GPU here; --miniature runs the same on the CPU")
    return options


def perform(part: Part, scratch: Path, seconds: float, options: argparse.Namespace) -> Outcome:
    device = "cpu" if options.miniature else "cuda"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TP_TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    if options.miniature:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    log, began = scratch / f"{part.name}.log", time.monotonic()
    with log.open("wb") as output:
        command = [sys.executable, *part.arguments(scratch, device, options.k)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, **streams)
    try:
        status = "failed" if process.wait(max(0, seconds - _GRACE)) else "passed"
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        _end(process)
    return Outcome(part, status, time.monotonic() - began, log.read_text(errors="replace"))


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, which would keep the card's memory from the next part."""
    if process.poll() is not None:
        return
    started = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)  # on which pytest prints its failures
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE - 2)
    for one in (process, *started):
        with suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait()


def main(options: argparse.Namespace, scratch: Path) -> bool:
    deadline = time.monotonic() + options.seconds
    chosen = options.parts or [name for name, part in PARTS.items() if not part.only_by_name]
    waiting = [part for name, part in PARTS.items() if name in chosen]
    outcomes: list[Outcome] = []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    while waiting:
        part, *waiting = waiting
        # A part may take what the later ones can spare, since the earlier ones tell more.
        kept = sum(later.least_share for later in waiting) * options.seconds
        outcomes.append(perform(part, scratch, deadline - time.monotonic() - kept, options))
        print(f"{part.name}: {outcomes[-1].status}, after {outcomes[-1].seconds:.0f} s", file=sys.stderr)
        options.report.write_text(render(outcomes, scratch, options.miniature))  # in case the machine is taken away
    print(options.report.read_text())
    print(f"This report is in {options.report}", file=sys.stderr)
    return all(outcome.status == "passed" for outcome in outcomes)


if __name__ == "__main__":
    with TemporaryDirectory(prefix="tp-gpu-check-", ignore_cleanup_errors=True) as temporary:
        sys.exit(0 if main(parse(), Path(temporary)) else 1)
