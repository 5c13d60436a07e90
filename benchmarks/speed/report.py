"""From measured runs to the table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

_COMPUTE = ("sample", "logprobs", "train")


@dataclass(frozen=True)
class Run:
    """Whatever is a step's is the mean over the steps after the first."""

    ends: list[float]
    """Seconds from the command's start to the end of each step."""
    memory_gib: float
    gpu_memory_gib: float | None
    tokens: float
    """In a step, with a shared prompt counted for each of its samples."""
    first_loss: float
    new_tokens: float = 0
    """In one completion."""
    phases: dict[str, float] = field(default_factory=dict)

    @property
    def step_s(self) -> float:
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)

    @property
    def start_s(self) -> float:
        """All that the first step's end comes later than a step takes, so the warm-up is part of it."""
        return self.ends[0] - self.step_s


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def summarise(runs: Mapping[str, Sequence[Run]], flops: float, rate: float) -> dict[str, Any]:
    """One row of the table. ``flops`` are the useful ones of a step, and ``rate`` is the machine's."""
    row: dict[str, Any] = {"useful_tflop": flops / 1e12}
    for side, own in runs.items():
        seconds = spread([run.step_s for run in own])
        row[side] = {
            "step_s": seconds,
            "start_s": median(run.start_s for run in own),
            "memory_gib": max(run.memory_gib for run in own),
            "gpu_memory_gib": max(run.gpu_memory_gib or 0 for run in own) or None,
            "share_of_rate": flops / seconds["median"] / rate,
            "tokens": fmean(run.tokens for run in own),
            "first_loss": fmean(run.first_loss for run in own),
            "runs": list(map(vars, own)),
        }
    if own := runs.get("tp"):
        phases = {name: fmean(run.phases[name] for run in own) for name in own[0].phases}
        wall = fmean(run.step_s for run in own)
        row["tp"]["phases_s"] = phases | {"other": wall - sum(phases.values())}
        row["tp"]["overhead"] = 1 - sum(phases.get(name, 0) for name in _COMPUTE) / wall
    if len(runs) == 2:
        ours, theirs = row["tp"]["step_s"], row["trl"]["step_s"]
        extremes = {"min": theirs["min"] / ours["max"], "max": theirs["max"] / ours["min"]}
        row["ratio"] = {"median": theirs["median"] / ours["median"], **extremes}
    return row


def render(results: Mapping[str, Any]) -> str:
    """Markdown."""
    machine, rows = results["machine"], results["rows"]
    speeds = [["Work", "tp's steps per hour over TRL's", "Useful TFLOP a step"]]
    sides = [["Work", "Side", "Runs", "Seconds a step", "Start-up, s", "Peak GiB", "Of the product rate"]]
    sides[0] += ["Tokens a step", "First loss"]
    phases = [["Work", "tp's seconds by phase", "Weight update, scoring and logging"]]
    for name, row in rows.items():
        speeds += [[name, _range(row["ratio"], " ×"), f"{row['useful_tflop']:.2f}"]] if "ratio" in row else []
        sides += [[name, side, *_cells(row[side])] for side in ("tp", "trl") if side in row]
        if ours := row.get("tp"):
            listed = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in ours["phases_s"].items())
            phases.append([name, listed, f"{ours['overhead']:.1%}"])
    heading = (
        f"{results['model']} in {machine['precision']} on {machine['name']}, where a large matrix product reaches "
        f"{machine['rate'] / 1e9:,.0f} GFLOP/s.\ntp {machine['tp']} as {results['profile']}; TRL {machine['trl']}. "
        "Medians, with the extremes in brackets."
    )
    return "\n\n".join([heading, *(_table(table) for table in (speeds, sides, phases) if table[1:])])


def _cells(side: Mapping[str, Any]) -> list[str]:
    gpu = f", GPU {side['gpu_memory_gib']:.1f}" if side["gpu_memory_gib"] else ""
    return [
        *(str(len(side["runs"])), _range(side["step_s"]), f"{side['start_s']:.0f}", f"{side['memory_gib']:.2f}{gpu}"),
        *(f"{side['share_of_rate']:.0%}", f"{side['tokens']:,.0f}", f"{side['first_loss']:.4f}"),
    ]


def _range(values: Mapping[str, float], unit: str = "") -> str:
    return f"{values['median']:.2f}{unit} ({values['min']:.2f} to {values['max']:.2f})"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
