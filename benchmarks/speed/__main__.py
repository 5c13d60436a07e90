"""Runs tp and TRL in turn on the same work, and compares them: `make bench ARGS="--rows grpo --repeats 5"`."""

import argparse
import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import yaml

from benchmarks.speed import run_tp, run_trl, survey
from benchmarks.speed.flops import step_flops
from benchmarks.speed.report import SIDES, Run, render, summarise
from benchmarks.speed.work import GSM8K, INSTRUCTIONS, MODELS, TABLE, Task, write_rows

_PARTIAL = "grpo.partial_rollouts={enabled: true, oversampling: 3, max_trajectory_age_steps: 4}"
_SIZES = {
    "repeats": "runs of each side",
    "steps": "steps in a run, of which the first is not timed",
    "batch": "rows of data in a step",
    "new_tokens": "most tokens in a completion",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add, rows = parser.add_argument, [work.name for work in TABLE["cpu"]]
    add("--rows", nargs="+", choices=rows, default=rows)
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="partial is tp with partial rollouts, in grpo-tail")
    for name, meaning in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    add("--profile", default="local:1", metavar="local:N", help="tp's ranks; default local:1")
    add("--trl-ranks", type=int, metavar="N", help="TRL's; default 1 with all cores, or one for each of tp's GPUs")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of tp")
    add("--trl", action="append", default=[], metavar="KEY=VALUE", help="an argument of TRL's config, as YAML")
    add("--model", help="a Hub id or a folder")
    add("--gsm8k", type=Path, default=GSM8K if GSM8K.exists() else None, metavar="FILE", help="default: the Hub's")
    add("--instructions", type=Path, default=INSTRUCTIONS, metavar="FILE")
    add("--earlier", type=Path, metavar="FILE", help="the output of --json, for the side that is not run now")
    add("--json", action="store_true", help="print JSON, with every run, and the tables on standard error")
    options = parser.parse_args()
    if not re.fullmatch(r"local:[1-9]\d*", options.profile):
        parser.error("--profile must be local:N, since both sides run on this machine")
    for name in (*_SIZES, "trl_ranks"):
        if (value := getattr(options, name)) is not None and value < (least := 2 if name == "steps" else 1):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    needed = {"gsm8k" if row.startswith("grpo") else "instructions" for row in options.rows} | {"earlier"}
    for name in needed:
        if (file := getattr(options, name)) and not file.is_file():
            parser.error(f"there is no file {file}; give --{name} FILE (docs/development.md describes the data)")
    return options


def measure(task: Task, options: argparse.Namespace, scratch: Path) -> dict[str, list[Run]]:
    ranks = options.trl_ranks or (_ranks(options) if task.device == "cuda" else 1)
    changes = {key: yaml.safe_load(value) for key, _, value in (change.partition("=") for change in options.trl)}
    sides = {
        "tp": lambda folder: run_tp.measure(task, folder, options.profile, options.set),
        "partial": lambda folder: run_tp.measure(task, folder, options.profile, [_PARTIAL, *options.set]),
        "trl": lambda folder: run_trl.measure(task, folder, ranks, changes),
    }
    runs: dict[str, list[Run]] = {side: [] for side in options.sides if side != "partial" or task.work.long_tail}
    for repeat in range(task.work.repeats):
        for side in sorted(runs, reverse=repeat % 2 == 1):  # so that a drift in the machine's speed favours neither
            run = sides[side](Path(mkdtemp(dir=scratch)))
            if len(run.ends) != task.work.steps:
                raise SystemExit(f"{side} took {len(run.ends)} steps of {task.work.name}, not {task.work.steps}")
            print(f"{task.work.name}, {side}: {run.step_s:.2f} s a step, {run.memory_gib:.2f} GiB", file=sys.stderr)
            runs[side].append(run)
    return runs


def earlier_runs(file: Path, task: Task, model: str) -> dict[str, list[Run]]:
    results = json.loads(file.read_text())
    row = results["rows"].get(task.work.name, {"work": {}})
    if results["model"] != model or row["work"] | {"repeats": task.work.repeats} != vars(task.work):
        raise SystemExit(f"{file} has no runs of {task.work.name} with this model and these sizes")
    return {side: [Run(**run) for run in row[side]["runs"]] for side in SIDES if side in row}


def _ranks(options: argparse.Namespace) -> int:
    return int(options.profile.partition(":")[2])


def main(options: argparse.Namespace, scratch: Path) -> None:
    sizes = {name: value for name in _SIZES if (value := getattr(options, name))}
    tasks = []
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        machine = pool.submit(survey.machine, _ranks(options)).result()
        model = options.model or MODELS[machine["device"]]
        folder, size = pool.submit(survey.model, model).result()
        for work in (replace(work, **sizes) for work in TABLE[machine["device"]] if work.name in options.rows):
            source, data = options.gsm8k if work.method == "grpo" else options.instructions, f"{work.name}.jsonl"
            pool.submit(write_rows, work, source, scratch / data).result()
            task = Task(work, folder, str(scratch / data), machine["device"])
            earlier = earlier_runs(options.earlier, task, model) if options.earlier else {}
            tasks.append((task, pool.submit(survey.lengths, folder, task.data).result(), earlier))
    results: dict[str, Any] = {"machine": machine, "model": model, "profile": options.profile, "rows": {}}
    try:
        for task, (lengths, opening), earlier in tasks:
            runs = earlier | measure(task, options, scratch)
            new_tokens = fmean(run.new_tokens for own in runs.values() for run in own)
            flops = step_flops(task.work, size, lengths, new_tokens, opening)
            results["rows"][task.work.name] = {"work": vars(task.work)} | summarise(runs, flops, machine["rate"])
    finally:  # the rows that were finished took long
        print(render(results), file=sys.stderr if options.json else sys.stdout)
        if options.json:
            print(json.dumps(results, indent=2))


if __name__ == "__main__":
    with TemporaryDirectory(prefix="tp-speed-") as temporary:
        main(parse(), Path(temporary))
