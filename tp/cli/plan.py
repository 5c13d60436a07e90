"""`tp plan`."""

from collections.abc import Iterator
from typing import Any

import click

from tp.cli import forecast as forecasts
from tp.cli.options import experiment_options, required_profile, warn
from tp.cli.terminal import cell, json_option, print_json, print_table
from tp.cluster.profiles import find_profile
from tp.errors import InputError, JobError
from tp.inspection.inspector import Inspector
from tp.lab.lab import Experiment
from tp.launch.dispatch import Queueing
from tp.launch.fit import fit
from tp.launch.forecast import Forecaster
from tp.launch.sizes import first_to_finish, is_range
from tp.plan.search import Plan
from tp.plan.summary import in_words, summarise
from tp.rehearse.full_size import launch as full_size
from tp.runs.store import RunStore

_BAR, _NODES_SHOWN = 48, 4
_PARTS = {
    "weights": ("W", "blue", "weights"),
    "gradients": ("G", "cyan", "gradients"),
    "optimizer": ("O", "green", "optimizer"),
    "reference": ("R", "bright_blue", "frozen models"),
    "activations": ("A", "yellow", "activations"),
    "logits": ("L", "red", "logits"),
    "vllm_weights": ("V", "magenta", "vLLM's weights"),
    "kv_cache": ("K", "bright_magenta", "KV cache"),
    "workspace": ("x", "white", "workspace"),
    "runtime": ("r", "bright_black", "runtime"),
}


@click.command()
@experiment_options
@click.option("--verify", is_flag=True, help="Also run the trainer at full size here, on tensors that hold no data.")
@forecasts.response_tokens_option
@click.option("--time", metavar="LIMIT", help="The time limit of one attempt, instead of the profile's.")
@click.option("--partition", help="For the starts of a range: Slurm's partition, instead of the profile's.")
@click.option("--account", help="For the starts of a range: Slurm's account, instead of the profile's.")
@json_option
def plan(
    experiment: Experiment,
    profile: str | None,
    overrides: tuple[str, ...],
    verify: bool,
    response_tokens: int | None,
    as_json: bool,
    **site: str | None,
) -> None:
    """Show an experiment's layout, memory and cost on a profile. A range such as h200:8..64 compares its sizes."""
    spec = required_profile(profile, experiment)
    flags = {name: value for name, value in site.items() if value is not None}
    if is_range(spec):
        if verify:
            raise InputError(f"--verify runs one layout; give one size in place of {spec}")
        _plan_range(experiment, spec, overrides, Queueing(flags=flags), response_tokens, as_json)
        return
    if unused := flags.keys() - {"time"}:
        raise InputError(f"--{min(unused)} is for Slurm's expected starts in a range, such as h200:8..64; drop it")
    hardware = find_profile(spec, experiment.lab.root).with_flags(flags)
    resolved = forecasts.resolve_for_forecast(experiment, hardware, overrides)
    warn(resolved.warnings)
    found = fit(resolved, hardware)
    if found.plan is None:
        raise InputError(f"cannot plan {experiment.name}: {cell(found.unknown)}")
    model = resolved.config.policy.model_name
    forecaster = Forecaster(RunStore(experiment.lab.runs), Inspector(), response_tokens)
    forecast = None if found.refused else forecaster.forecast(found)
    summary = {
        "model": model,
        "profile": hardware.spec,
        **summarise(found.plan),
        "forecast": forecasts.as_json(forecast),
    }
    if not as_json:
        _print(summary, found.plan)
    if forecast and not as_json:
        click.echo()
        forecasts.print_forecast(forecast, hardware.device)
    findings = full_size.verify(found.plan) if verify and not found.refused else None
    if as_json:
        print_json(summary | ({"verified": findings.summary()} if findings else {}))
    elif findings:
        _print_verified(findings.summary())
    warn(found.check())
    if findings:
        warn(findings.warnings())
        if failures := findings.failures():
            raise JobError("\n".join(f"--verify: {line}" for line in failures))


def _plan_range(
    experiment: Experiment,
    spec: str,
    overrides: tuple[str, ...],
    queueing: Queueing,
    response_tokens: int | None,
    as_json: bool,
) -> None:
    sizing, sizes = forecasts.compare_sizes(experiment, spec, overrides, queueing, response_tokens)
    if all(size.obstacle for size in sizes) and not as_json:  # what they would cost is still worth knowing
        forecasts.print_sizes(sizes, None)
    chosen = first_to_finish(sizes)
    pool = sizing.with_pool(chosen)
    warn(chosen.checked.warnings if chosen.checked else ())
    if as_json:
        described = {"chosen": chosen.profile.spec, "sizes": list(map(forecasts.size_as_json, sizes))}
        print_json(described | {"pool": pool and forecasts.size_as_json(pool)})
        return
    forecasts.print_sizes(sizes, chosen)
    click.echo(f"\n{forecasts.choice_in_words(sizes, chosen)}")
    if pool:
        click.echo(forecasts.pool_in_words(pool))
    if chosen.forecast:
        click.echo()
        forecasts.print_forecast(chosen.forecast, chosen.profile.device)


def _print_verified(verified: dict[str, Any]) -> None:
    click.secho("\nA step of the trainer at full size, in GiB of tensors", bold=True)
    click.echo("PLANNED leaves out the runtime's allowance. CALLS counts a rank's collectives, which differ by stage.")
    sizes = ("peak_gib", "planned_gib", "left_gib")
    rows = [
        [rank["rank"], rank["stage"], *(f"{rank[size]:.2f}" for size in sizes), rank["collectives"]]
        for rank in verified["ranks"]
    ]
    print_table(["RANK", "STAGE", "PEAK", "PLANNED", "LEFT", "CALLS"], rows)
    click.echo(f"The ranks' collectives {'match' if verified['collectives_match'] else 'do not match'}.")


def _print(summary: dict[str, Any], plan: Plan) -> None:
    trained = summary["trained_parameters"]
    every = summary["parameters"]
    share = f", {_count(trained)} trained" if trained != every else ""
    click.echo(f"{cell(summary['model'])}: {_count(every)} parameters{share}")
    click.secho(f"{summary['profile']}: {in_words(summary['layout'])}\n", bold=True)
    click.echo("\n".join([*_devices(plan), "", *_memory(summary), ""]))
    settings = summary["settings"].items()
    rows = [[key, value, "set" if key in summary["pinned"] else "auto"] for key, value in settings]
    print_table(["SETTING", "VALUE", "FROM"], rows)
    if others := summary["runners_up"]:
        click.echo()
        rows = [[in_words(other["layout"]), f"{other['memory_gib']:.1f}", other["reason"]] for other in others]
        print_table(["RUNNER-UP", "GiB", "WHY IT LOST"], rows)
    click.echo(f"\nA checkpoint takes {summary['checkpoint_gib']:,.1f} GiB.")


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.2f}B" if parameters >= 1e9 else f"{parameters / 1e6:.1f}M"


def _devices(plan: Plan) -> Iterator[str]:
    """Megatron counts through TP first, then CP, DP and PP."""
    layout = plan.best.layout
    choice = plan.best.choice
    hardware = plan.memory_model.hardware
    per_stage = layout.stage_size
    total = hardware.devices + hardware.samplers
    trainers = range(hardware.devices)
    engines = range(total - hardware.engines, total)
    nodes = total // hardware.per_node
    rows = {
        "stage": lambda rank: rank // per_stage,
        "replica": lambda rank: rank % per_stage // (layout.tp * layout.cp),
    }
    if layout.tp > 1:
        rows["TP shard"] = lambda rank: rank % layout.tp
    if layout.cp > 1:
        rows["CP shard"] = lambda rank: rank // layout.tp % layout.cp
    if layout.ep > 1:
        rows["EP shard"] = lambda rank: rank % layout.ep
    marks = {name: {rank: of(rank) for rank in trainers} for name, of in rows.items()}
    if plan.memory_model.work.new_tokens:
        marks["vLLM engine"] = {rank: number // choice.vllm_tp for number, rank in enumerate(engines)}
    width = len(str(total - 1)) + 2
    shown = range(nodes) if nodes <= _NODES_SHOWN else (0, 1, None, nodes - 1)
    for node in shown:
        if node is None:
            yield f"… {nodes - 3} more nodes"
            continue
        ranks = range(node * hardware.per_node, (node + 1) * hardware.per_node)
        title = f"node {node}, {'GPU' if hardware.gpu else 'rank'}"
        yield click.style(f"{title:<15}" + "".join(f"{rank - ranks.start:>{width}}" for rank in ranks), bold=True)
        for name, of in marks.items():
            if any(rank in of for rank in ranks):
                yield f"  {name:<13}" + "".join(f"{of.get(rank, '·'):>{width}}" for rank in ranks)
    if layout.pp > 1:
        yield f"Layers on each stage: {', '.join(map(str, layout.stage_layers(plan.memory_model.work.shape.layers)))}"


def _memory(summary: dict[str, Any]) -> Iterator[str]:
    memory = summary["memory_gib"]
    capacity = summary["device_memory_gib"]
    where = f"stage {summary['stage']}, the fullest" if summary["layout"]["pp"] > 1 else "each rank"
    yield click.style(f"GiB on {where}" + (f", of {capacity:.0f}" if capacity else ""), bold=True)
    scale = _BAR / max(memory["total"], capacity or 0)
    for phase, parts in summary["phases"].items():
        bar = ""
        used = 0.0
        drawn = 0
        for part, (letter, colour, _) in _PARTS.items():
            used += parts[part]
            bar += click.style(letter * (round(used * scale) - drawn), fg=colour, reverse=True)
            drawn = round(used * scale)
        yield f"  {phase:<7}{bar}{'·' * (_BAR - drawn)} {parts['total']:7.1f}"
    for part, (letter, colour, name) in _PARTS.items():
        if memory[part]:
            yield f"  {click.style(letter, fg=colour, reverse=True)} {name:<17}{memory[part]:7.1f}"
