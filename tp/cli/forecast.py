"""Forecasts in the terminal: of one size, of a range of sizes, and beside what a run has measured."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from tp.cli.terminal import cell, print_table
from tp.cluster.durations import in_words
from tp.cluster.profiles import Profile
from tp.config.schema import NotKnownYet
from tp.errors import InputError, JobError
from tp.inspection.inspector import Inspector
from tp.inspection.steps import ENDLESS
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.launch.dispatch import Queueing, use_caches
from tp.launch.downloads import fetch_data, fetch_model_configs
from tp.launch.forecast import Forecaster
from tp.launch.sizes import Size, Sizing, profiles_in
from tp.loop.undeclared import as_method
from tp.plan.summary import in_words as layout_in_words
from tp.runs.forecast import Range, RunForecast
from tp.runs.store import RunStore

response_tokens_option = click.option(
    "--response-tokens", type=click.IntRange(1), metavar="N", help="For the forecast: a response's mean length."
)


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g}s" if seconds < 10 else in_words(seconds)


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def _quantities(device: str) -> dict[str, tuple[str, Callable[[float], str]]]:
    """By their keys in JSON: a name, and how to write a value."""
    return {
        "steps": ("steps", _amount),
        "step_s": ("a step", _seconds),
        "hours": ("in all", lambda hours: _seconds(hours * 3600)),
        "gpu_hours": ("GPU-hours" if device == "cuda" else "rank-hours", _amount),
        "requeues": ("requeues", _amount),
        "disk_gib": ("disk, GiB", _amount),
    }


def _ranges(forecast: RunForecast) -> dict[str, Range | None]:
    return {
        "steps": forecast.steps,
        "step_s": forecast.step_seconds,
        "hours": forecast.hours,
        "gpu_hours": forecast.device_hours,
        "requeues": forecast.requeues,
        "disk_gib": forecast.disk_gib,
    }


def _span(span: Range | None, words: Callable[[float], str]) -> str:
    if span is None:
        return "not known"
    return " to ".join(dict.fromkeys((words(span.low), words(span.high))))


def as_json(forecast: RunForecast | None) -> dict[str, Any] | None:
    if forecast is None:
        return None
    ranges = _ranges(forecast)
    ends = {key: span and [span.low, span.high] for key, span in ranges.items()}
    return {
        **ends,
        "steps": forecast.steps and round(forecast.steps.expected),
        "steps_range": ends["steps"],
        "expected": {key: span and span.expected for key, span in ranges.items()},
        **forecast.model_dump(include={"assumptions", "calibrated_by", "step"}),
    }


def print_forecast(forecast: RunForecast, device: str) -> None:
    ranges = _ranges(forecast)
    rows = []
    for key, (name, words) in _quantities(device).items():
        span = ranges[key]
        rows.append([name, _span(span, words), span and words(span.expected)])
    print_table(["FORECAST", "RANGE", "EXPECTED"], rows)
    click.echo("\n".join(["It assumes:", *(f"  {cell(line)}" for line in forecast.assumptions)]))


def beside_facts(forecast: RunForecast, facts: Mapping[str, float | None], device: str, *, so_far: bool) -> str:
    ranges = _ranges(forecast)
    lines = []
    for key, (name, words) in _quantities(device).items():
        span, fact = ranges[key], facts[key]
        measured = "" if fact is None else f"measured {words(fact)}" + " so far" * so_far
        lines.append(f"{name:<12}{_span(span, words):<20}{measured}".rstrip())
    return "\n".join(lines)


def resolve_for_forecast(experiment: Experiment, profile: Profile, overrides: Sequence[str], **how: bool) -> Resolved:
    """Downloads the models' configs and, where the number of steps depends on it, the data."""
    use_caches(profile)
    resolved = resolve(experiment, profile, overrides, **how)
    if fetch_model_configs(resolved, exact=False):
        resolved = resolve(experiment, profile, overrides, **how)
    method = as_method(resolved.config)
    with suppress(InputError, JobError, NotKnownYet):  # the forecast then says that it cannot count the rows
        if method and method.requirements().loop.max_num_steps >= ENDLESS:
            fetch_data(resolved)
    return resolved


def compare_sizes(
    experiment: Experiment,
    spec: str,
    overrides: Sequence[str],
    queueing: Queueing,
    response_tokens: int | None,
    validate: bool = True,
) -> tuple[Sizing, list[Size]]:
    profiles = profiles_in(spec, experiment)
    resolve_for_forecast(experiment, profiles[0], overrides, validate=validate, checks=False)
    forecaster = Forecaster(RunStore(experiment.lab.runs), Inspector(), response_tokens)
    sizing = Sizing(experiment, overrides, queueing, forecaster, validate)
    return sizing, sizing.compare(profiles)


def size_as_json(size: Size) -> dict[str, Any]:
    return {
        "profile": size.profile.spec,
        "layout": size.layout,
        "wait_seconds": size.wait,
        "finish_seconds": size.finish,
        "obstacle": size.obstacle or None,
        "forecast": as_json(size.forecast),
    }


def print_sizes(sizes: Sequence[Size], chosen: Size | None) -> None:
    quantities = _quantities(sizes[0].profile.device)
    shown = ("step_s", "hours", "gpu_hours", "requeues")
    rows = []
    for size in sizes:
        spans = [size.forecast and _span(_ranges(size.forecast)[key], quantities[key][1]) for key in shown]
        times = [None, None] if size.obstacle else [_start(size), size.finish and f"in {_seconds(size.finish)}"]
        layout = size.layout and layout_in_words(size.layout)
        rows.append([size.profile.spec, layout, *spans, *times, "finishes first" if size is chosen else _note(size)])
    print_table(["PROFILE", "LAYOUT", *(quantities[key][0].upper() for key in shown), "STARTS", "ENDS", ""], rows)


def _note(size: Size) -> str:
    if size.is_tight and not size.obstacle:
        return "its memory is a close call"
    return size.obstacle.partition("\n")[0].removeprefix(f"--profile {size.profile.spec}: ")


def _start(size: Size) -> str:
    if size.wait is None:
        return "not known"
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() + size.wait)) if size.wait else "now"


def choice_in_words(sizes: Sequence[Size], chosen: Size) -> str:
    """Why that size, and what it costs beside the cheapest."""
    spec, forecast = chosen.profile.spec, chosen.forecast
    start = "it has no expected start" if chosen.wait is None else f"it starts {_start(chosen)}"
    if forecast is None or forecast.device_hours is None or forecast.hours is None:
        return (
            f"{spec} is the {'fastest' if forecast else 'largest'} that starts first ({start}); its cost is not known."
        )
    unit = _quantities(chosen.profile.device)["gpu_hours"][0]
    cost = (
        f"takes {_span(forecast.hours.times(3600), _seconds)}, and costs {_span(forecast.device_hours, _amount)} {unit}"
    )
    words = f"{spec} should finish first: {start}, {cost}."
    costs = {
        number: size.forecast.device_hours.expected
        for number, size in enumerate(sizes)
        if size.forecast and size.forecast.device_hours and not size.obstacle
    }
    least = min(costs, key=costs.__getitem__)
    cheapest, more = sizes[least], forecast.device_hours.expected / costs[least] - 1
    if more < 0.005:
        return f"{words} No other size costs less."
    later = _seconds(max(0.0, (cheapest.finish or 0) - (chosen.finish or 0)))
    return f"{words} That is {more:.0%} more than {cheapest.profile.spec}, which would end {later} later."


def pool_in_words(pool: Size) -> str:
    assert pool.forecast
    flags = " ".join(f"--profile {part}" for part in pool.profile.spec.split(","))
    step = _span(pool.forecast.step_seconds, _seconds)
    return f"With async_grpo, the best split of that size for a pool is {flags}, at {step} a step."
