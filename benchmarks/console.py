"""Times the console in Chromium: a matrix of 1,000 runs by 500 columns, and a run of 100,000 steps.

    python benchmarks/console.py [CHROMIUM]

The runs are made up. A warm start is a new tab, with the console running and its scripts in the browser's cache. Each
long run is opened for the first time, so its time includes reading its metrics.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import BrowserContext, Page, sync_playwright

from tp.lab.scaffold import init_lab
from tp.runs.files import append_lines
from tp.runs.metrics import MetricsWriter
from tp.runs.records import Attempt, ConfigRecord, History, Launch, Progress, RunRecord
from tp.runs.run import Run

RUNS, METRICS, SETTINGS, STEPS, REPEATS = 1000, 300, 200, 100_000, 5
LOGGED = ["train/loss", "train/reward", *(f"{group}/m{n}" for group in ("train", "perf") for n in range(9))]
MATRIX_SHOWN = "() => document.querySelector('.ag-cell[col-id^=metric]')?.textContent"
CURVES_SHOWN = "() => document.querySelectorAll('.leading .js-plotly-plot:has(.js-line)').length == 2"


def write_run(folder: Path, number: int) -> None:
    folder.mkdir(parents=True)
    launch = Launch(time=number, user="someone", profile="h200:8", device="cuda", nodes=1, devices_per_node=8)
    names = {"experiment": f"e{number % 20}", "method": "tp/grpo", "project": "lab", "objective": "train/m0"}
    Run(folder).save(RunRecord(created=time.time(), maximize=True, launches=(launch,), **names))
    History(attempts=(Attempt(launch=0, started=0, nodes="n", outcome="completed"),)).write(folder / "history.json")
    ConfigRecord(values={"policy": {f"k{n}": random.randrange(9) for n in range(SETTINGS)}}).write(
        folder / "config.json"
    )
    latest = {f"train/m{n}": random.random() for n in range(METRICS)}
    Progress(step=STEPS, total=STEPS, latest=latest).write(folder / "progress.json")


def write_runs(runs: Path) -> None:
    for number in range(RUNS):
        write_run(runs / f"run-{number}", number)
    rows = ({"step": step, **{name: random.random() for name in LOGGED}} for step in range(STEPS))
    append_lines(runs / "run-0/metrics.jsonl", rows)
    for number in range(1, REPEATS + 1):
        shutil.copy(runs / "run-0/metrics.jsonl", runs / f"run-{number}")


def timed(context: BrowserContext, address: str, shown: str) -> tuple[float, Page]:
    for earlier in context.pages[1:]:  # the first keeps the browser's session, and so its cookie
        earlier.close()
    page, start = context.new_page(), time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function(shown)
    return time.perf_counter() - start, page


def report(what: str, seconds: list[float]) -> None:
    print(f"{what}: {statistics.median(seconds):.2f} s (median of {len(seconds)}; slowest {max(seconds):.2f} s)")


def measure(context: BrowserContext, url: str, server: psutil.Process, runs: Path) -> None:
    base = url.partition("/?")[0]
    print(f"matrix, empty browser cache: {timed(context, url, MATRIX_SHOWN)[0]:.2f} s")
    report(
        f"matrix, {RUNS} × {METRICS + SETTINGS}, warm", [timed(context, base, MATRIX_SHOWN)[0] for _ in range(REPEATS)]
    )
    print(f"cells in the page: {context.pages[-1].locator('.ag-cell').count()}")
    print(f"long run, empty browser cache: {timed(context, f'{base}/runs/run-0', CURVES_SHOWN)[0]:.2f} s")
    times = [timed(context, f"{base}/runs/run-{n}", CURVES_SHOWN)[0] for n in range(1, REPEATS + 1)]
    report(f"run of {STEPS} steps × {len(LOGGED)} metrics", times)
    context.pages[-1].close()

    version = context.request.get(f"{base}/api/runs").json()["version"]
    MetricsWriter(runs / "run-1").log(STEPS, {"train/loss": 1})
    for what, address in (("matrix", f"runs?since={version}"), ("curve", "curves?run=run-1&metric=train/loss")):
        before, start = server.io_counters().read_chars, time.perf_counter()
        sent = len(context.request.get(f"{base}/api/{address}").body())
        seconds, read = time.perf_counter() - start, server.io_counters().read_chars - before
        print(f"refresh of the {what} after one new step: {seconds:.3f} s, {read} bytes read, {sent} bytes sent")


def main(lab: Path, chromium: str | None) -> None:
    os.environ.pop("TP_RUNS_DIR", None)
    init_lab(lab)
    write_runs(lab / "runs")
    command, start = [sys.executable, "-m", "tp", "console", "--port", "0", "--json"], time.perf_counter()
    with subprocess.Popen(command, cwd=lab, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
        try:
            url = json.loads(next(line for line in server.stdout if '"url"' in line).split(": ")[1].rstrip(",\n"))
            print(f"tp console, until it prints its address: {time.perf_counter() - start:.2f} s")
            # A profile on disk, as a user has: a private window keeps no compiled scripts.
            context = driver.chromium.launch_persistent_context(
                lab / "browser",
                executable_path=chromium,
                args=["--disable-gpu"],
                viewport={"width": 1920, "height": 1080},
            )
            context.set_default_timeout(120_000)
            measure(context, url, psutil.Process(server.pid), lab / "runs")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "lab", sys.argv[1] if len(sys.argv) > 1 else shutil.which("chromium"))
