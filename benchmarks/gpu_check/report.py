"""The report, in Markdown."""

import json
import platform
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check.parts import Part
from benchmarks.speed.report import Run
from tp.cluster.gpus import visible_gpus
from tp.runs.metrics import read_metrics

TARGET = 2.0
_PACKAGES = ("torch", "triton", "megatron-core", "vllm", "transformers", "fla-core", "trl")
_COLUMNS = {
    "Seconds": "perf/step_s",
    "Weight update": "perf/weights_s",
    "Sampling": "perf/sample_s",
    "Scoring": "perf/score_s",
    "Training": "perf/train_s",
    "Tokens/s": "perf/tokens_per_s_per_device",
    "MFU": "perf/mfu",
    "Mean length": "train/response_length",
    "At the limit": "train/truncated",
    "Log-prob gap": "train/logprob_gap",
    "Peak GiB": "perf/peak_memory_gib",
    "Planned GiB": "perf/predicted_memory_gib",
}
_LOG_LINES = 300


@dataclass(frozen=True)
class Outcome:
    part: Part
    status: str
    seconds: float
    log: str


def render(outcomes: Sequence[Outcome], scratch: Path, miniature: bool) -> str:
    where = "A miniature on the CPU, whose figures say nothing of a GPU" if miniature else visible_gpus()[0].name
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = ", ".join(f"{name} {package.version if package else 'missing'}" for name, package in found.items())
    lines = [
        "# GPU check",
        "",
        f"{where}; {time.strftime('%Y-%m-%d')}; Python {platform.python_version()}, {versions}.",
    ]
    lines += [
        "",
        *_table(["Part", "Result", "Seconds"], [[o.part.name, o.status, f"{o.seconds:.0f}"] for o in outcomes]),
    ]
    for outcome in outcomes:
        details = {"tp": _steps, "trl": _ratio, "": _tests}[outcome.part.side]
        lines += ["", f"## {outcome.part.title}: {outcome.status}", "", *details(outcome, scratch)]
        if outcome.status != "passed":
            lines += [
                "",
                "The end of its log:",
                "",
                *(f"    {line}" for line in outcome.log.splitlines()[-_LOG_LINES:]),
            ]
    return "\n".join(lines) + "\n"


def _table(head: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]


def _steps(_: Outcome, scratch: Path) -> Iterator[str]:
    """From the run's own metrics, so that a run which failed still shows its steps."""
    steps = [row for run in scratch.glob("tp/runs/*") for row in read_metrics(run)]
    if not steps:
        yield "No step was finished."
        return
    rows = [[str(row["step"]), *(_figure(row.get(name)) for name in _COLUMNS.values())] for row in steps]
    yield from _table(["Step", *_COLUMNS], rows)
    yield from ["", "The first step includes compiling."]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _ratio(_: Outcome, scratch: Path) -> Iterator[str]:
    files = {side: scratch / f"{side}.json" for side in ("tp", "trl")}
    runs = {side: Run(**json.loads(file.read_text())) for side, file in files.items() if file.exists()}
    head = ["Side", "Seconds a step", "Tokens a step", "Mean length", "GiB on the GPU", "Seconds to start"]
    figures = {side: (r.step_s, r.tokens, r.new_tokens, r.gpu_memory_gib, r.start_s) for side, r in runs.items()}
    yield from _table(head, [[side, *map(_figure, own)] for side, own in figures.items()])
    yield ""
    if len(runs) < len(files):
        yield "A ratio needs both `steps` and `trl` to pass in one run."
        return
    ratio = runs["trl"].step_s / runs["tp"].step_s
    verdict = "meets" if ratio >= TARGET else "misses"
    yield f"After the first step, tp is **{ratio:.2f} times** as fast as TRL. That {verdict} the target of {TARGET:g}."


def _tests(outcome: Outcome, _: Path) -> Iterator[str]:
    """From pytest's line for each test, so that a part which ran out of time still shows those that ended."""
    results = re.findall(
        r"(?:^\[gw\d+\] \[ *\d+%\] |^tests/\S+::.* )(PASSED|FAILED|ERROR|SKIPPED)\b", outcome.log, re.M
    )
    yield (", ".join(f"{count} {word.lower()}" for word, count in Counter(results).items()) or "No test ended") + "."
    if summary := re.findall(r"^(?:FAILED|ERROR|SKIPPED) .*", outcome.log, re.M):
        yield from ["", *(f"- {line}" for line in summary)]
