"""`tp plan`."""

from collections.abc import Iterator
from typing import Any

import click

from tp.cli.options import experiment_options, required_profile, warn
from tp.cli.terminal import cell, json_option, print_json, print_table
from tp.cluster.profiles import find_profile
from tp.errors import InputError, JobError
from tp.lab.lab import Experiment
from tp.lab.resolve import resolve
from tp.launch.dispatch import use_caches
from tp.launch.downloads import fetch_model_configs
from tp.launch.fit import fit
from tp.plan.search import Plan
from tp.plan.summary import in_words, summarise
from tp.rehearse.full_size import launch as full_size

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
@json_option
def plan(experiment: Experiment, profile: str | None, overrides: tuple[str, ...], verify: bool, as_json: bool) -> None:
    """Show an experiment's layout and memory on a profile."""
    hardware = find_profile(required_profile(profile, experiment), experiment.lab.root)
    use_caches(hardware)
    resolved = resolve(experiment, hardware, overrides)
    if fetch_model_configs(resolved, exact=False):
        resolved = resolve(experiment, hardware, overrides)
    warn(resolved.warnings)
    found = fit(resolved, hardware)
    if found.plan is None:
        raise InputError(f"cannot plan {experiment.name}: {cell(found.unknown)}")
    model = resolved.config.policy.model_name
    summary = {"model": model, "profile": hardware.spec} | summarise(found.plan)
    if not as_json:
        _print(summary, found.plan)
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
    """Megatron counts through TP first, then DP, then PP."""
    layout = plan.best.layout
    choice = plan.best.choice
    hardware = plan.memory_model.hardware
    per_stage = layout.tp * layout.dp
    total = hardware.devices + hardware.samplers
    trainers = range(hardware.devices)
    engines = range(total - hardware.engines, total)
    nodes = total // hardware.per_node
    rows = {"stage": lambda rank: rank // per_stage, "replica": lambda rank: rank % per_stage // layout.tp}
    if layout.tp > 1:
        rows["TP shard"] = lambda rank: rank % layout.tp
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
