"""From measured runs to the table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

SIDES = ("tp", "partial", "trl")
"""The second is tp with partial rollouts."""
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
    trained_per_s: float = 0
    """Response tokens. tp's counts its first step too, in which partial rollouts sample for later ones."""
    longest: float = 0
    """The longest completion of a step."""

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
            "trained_per_s": spread([run.trained_per_s for run in own]),
            "new_tokens": fmean(run.new_tokens for run in own),
            "longest": fmean(run.longest for run in own),
            "first_loss": fmean(run.first_loss for run in own),
            "runs": list(map(vars, own)),
        }
        if side != "trl":
            phases = {name: fmean(run.phases[name] for run in own) for name in own[0].phases}
            wall = fmean(run.step_s for run in own)
            row[side]["phases_s"] = phases | {"other": wall - sum(phases.values())}
            row[side]["overhead"] = 1 - sum(phases.get(name, 0) for name in _COMPUTE) / wall
    if "partial" in runs:
        others = [side for side in runs if side != "partial"]
        ours = row["partial"]["trained_per_s"]
        row["partial_over"] = {side: ratio(ours, row[side]["trained_per_s"]) for side in others}
    elif len(runs) == 2:
        row["ratio"] = ratio(row["trl"]["step_s"], row["tp"]["step_s"])
    return row


def ratio(above: Mapping[str, float], below: Mapping[str, float]) -> dict[str, float]:
    """Of two spreads' medians, with the least and the most that any two runs give."""
    extremes = {"min": above["min"] / below["max"], "max": above["max"] / below["min"]}
    return {"median": above["median"] / below["median"], **extremes}


def render(results: Mapping[str, Any]) -> str:
    """Markdown."""
    machine, rows = results["machine"], results["rows"]
    speeds = [["Work", "tp's steps per hour over TRL's", "Useful TFLOP a step"]]
    sides = [["Work", "Side", "Runs", "Seconds a step", "Start-up, s", "Peak GiB", "Of the product rate"]]
    sides[0] += ["Tokens a step", "First loss"]
    phases = [["Work", "Side", "Seconds by phase", "Weight update, scoring and logging"]]
    tails = [["Work", "Side", "Trained tokens a second", "Partial over it", "Mean response", "A step's longest"]]
    for name, row in rows.items():
        speeds += [[name, _range(row["ratio"], " ×"), f"{row['useful_tflop']:.2f}"]] if "ratio" in row else []
        sides += [[name, side, *_cells(row[side])] for side in SIDES if side in row]
        for side in [side for side in SIDES if "phases_s" in row.get(side, ())]:
            listed = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in row[side]["phases_s"].items())
            phases.append([name, side, listed, f"{row[side]['overhead']:.1%}"])
        if "partial_over" in row:
            tails += [[name, side, *_tail_cells(row, side)] for side in SIDES if side in row]
    heading = (
        f"{results['model']} in {machine['precision']} on {machine['name']}, where a large matrix product reaches "
        f"{machine['rate'] / 1e9:,.0f} GFLOP/s.\ntp {machine['tp']} as {results['profile']}; TRL {machine['trl']}. "
        "Medians, with the extremes in brackets."
    )
    return "\n\n".join([heading, *(_table(table) for table in (speeds, tails, sides, phases) if table[1:])])


def _tail_cells(row: Mapping[str, Any], side: str) -> list[str]:
    gain = _range(row["partial_over"][side], " ×") if side != "partial" else ""
    return [_range(row[side]["trained_per_s"]), gain, f"{row[side]['new_tokens']:.0f}", f"{row[side]['longest']:.0f}"]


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
