"""The parts of a rehearsal, each of which runs in a process of its own and adds to the report."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tp.config.schema import Context
from tp.errors import Interrupted, JobError
from tp.extend.loading import load
from tp.lab.resolve import resolve_on_node
from tp.loop.models import require_one_vocabulary
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.shapes import read_shape
from tp.node.placement import Placement
from tp.rehearse import checks
from tp.rehearse.miniature import save_small_model, small_config
from tp.rehearse.report import ReportLine, Scratch
from tp.runs.checkpoints import Checkpoints
from tp.runs.job import Job
from tp.runs.metrics import read_metrics, read_samples
from tp.runs.run import AttemptFolder

_WIDEST_GAP = 1e-2
_NAMES = 12


def prepare(scratch: Scratch) -> Iterator[ReportLine]:
    resolved = resolve_on_node(scratch.snapshot, scratch.spec.inputs)
    context = resolved.context
    checks.fetch(resolved.config, context)
    real = hub.fetch_config(resolved.config.policy.model_name, context)
    family = read_shape(real).family
    yield from checks.examine(_small(scratch)[1], context)
    method = as_method(resolved.config)
    assert method is not None
    require_one_vocabulary(method.policy, method.requirements(), context)
    parameters = save_small_model(real, scratch.model, overrides=method.policy.hf_config_overrides)
    yield ReportLine(check="model", detail=f"a random {family} of {parameters / 1e6:.1f}M parameters stands in")
    scratch.other_models.mkdir()
    for seed, (role, model) in enumerate(method.requirements().models.items(), 1):
        own = hub.fetch_config(model.name, context)
        save_small_model(own, scratch.other_models / role, model.head, seed, method.policy.overrides_for(model.name))
        yield ReportLine(check="model", detail=f"another stands in for the {role}")


def train(scratch: Scratch, step: int, port: int, rank: int) -> Iterator[ReportLine]:
    """The first step ends as it would at a time limit. The second, in new processes, resumes."""
    ranks = scratch.spec.ranks
    place = Placement(rank, rank, ranks, ranks, "localhost", "127.0.0.1")
    os.environ.update(place.environment(port, scratch.dir, os.environ))
    entry, config, context = _small(scratch)
    attempt = AttemptFolder(scratch.dir / f"attempt-{step}")
    attempt.dir.mkdir(exist_ok=True)
    if step == 1:
        attempt.raise_flag("halt")
    job = Job(
        config=config,
        context=context,
        dir=scratch.run,
        rehearsal=True,
        stand_ins={folder.name: folder for folder in scratch.other_models.iterdir()},
        attempt=attempt,
        rank=rank,
        local_rank=rank,
        world_size=ranks,
    )
    with suppress(Interrupted):
        load(entry)(job)
    from tp.device import world

    world.barrier()  # the others may still be reading what this rank sent
    if rank == 0:
        yield from _outcome(scratch.run, step)


def export(scratch: Scratch) -> Iterator[ReportLine]:
    from tp.results.export import write_model
    from tp.results.weights import Weights

    _, config, context = _small(scratch)
    (folder := scratch.dir / "export").mkdir()
    weights = Weights(config.policy.model_name, config.policy.tokenizer, context, Checkpoints(scratch.run).latest())
    adapter = write_model(weights, folder, merge=False)
    files = sum(1 for _ in folder.iterdir())
    yield ReportLine(check="export", detail=f"{'an adapter' if adapter else 'a Hugging Face model'} of {files} files")


def _small(scratch: Scratch) -> tuple[str, Any, Context]:
    spec = scratch.spec
    resolved = resolve_on_node(scratch.snapshot, spec.inputs, checks=False)
    return resolved.recipe.run, small_config(resolved.config, scratch.model, spec.choice), resolved.context


def _outcome(run: Path, step: int) -> Iterator[ReportLine]:
    metrics = next((row for row in read_metrics(run) if row["step"] == step), None)
    saved = Checkpoints(run).latest()
    if metrics is None or saved is None or saved.step != step:
        raise JobError(f"the method did not take and save step {step}; does its data last for two steps?")
    figures = {name: metrics[name] for name in metrics if name.startswith("train/") and metrics[name] is not None}
    if not figures.get("train/grad_norm"):
        raise JobError(
            f"step {step} had no gradient; check that the samples have trained tokens, and the loss's weights"
        )
    detail = f"loss {figures['train/loss']:.4g}, gradient norm {figures['train/grad_norm']:.3g}"
    gap = figures.get("train/logprob_gap")
    if gap is not None:
        if not gap <= _WIDEST_GAP:
            raise JobError(f"vLLM's log-probs are {gap:.3g} from the trainer's in step {step}; please report this")
        detail += f", vLLM's log-probs within {gap:.0e} of the trainer's"
    samples = read_samples(run, step)
    if step == 2:
        yield ReportLine(check="resume", detail="new processes went on from the checkpoint of step 1")
    else:
        yield from _shown(samples)
    yield ReportLine(check=f"step {step}", detail=detail, figures=figures)
    if error := next((sample["error"] for sample in samples if sample.get("error")), None):
        yield ReportLine(check="scoring", status="warning", detail=f"a random response made it fail: {error}")
    if step == 1:
        yield ReportLine(check="save", detail="it stopped as at a time limit, with a checkpoint")
    elif names := [name for name in metrics if name.startswith("val/")]:
        listed = ", ".join(sorted(names, key=lambda name: name.count("/"))[:_NAMES])
        yield ReportLine(check="validation", detail=f"it logs {listed}{' and more' if len(names) > _NAMES else ''}")
    else:
        yield ReportLine(check="validation", status="skipped", detail="the experiment has no validation data")


def _shown(samples: list[dict[str, Any]]) -> Iterator[ReportLine]:
    """The first of each task, with each of its sequences."""
    first: dict[str | None, dict[str, Any]] = {}
    for sample in samples:
        if sample.get("completion"):
            first.setdefault(sample.get("task"), sample)
    for task, sample in first.items():
        sequences = sample.get("sequences") or [_stretches(sample)]
        for number, sequence in enumerate(sequences, 1):
            which = [task] if task else []
            which += [f"sequence {number} of {len(sequences)}"] if len(sequences) > 1 else []
            detail = ": ".join([*which, "the random model's tokens are the trained ones"])
            yield ReportLine(check="sample", detail=detail, sample=tuple(map(tuple, sequence)))


def _stretches(sample: dict[str, Any]) -> tuple[tuple[str, bool], ...]:
    """Of a method that logs no sequences. A response is text, and an episode is a list of messages."""
    if isinstance(sample["completion"], str):
        return (sample["prompt"], False), (sample["completion"], True)
    stretches: list[tuple[str, bool]] = []
    for sampled, turn in [(part == "completion", turn) for part in ("prompt", "completion") for turn in sample[part]]:
        separator = "\n" if stretches else ""
        label = f"{separator}{turn['role']}: "
        stretches += [(label, False), (turn["content"], sampled and turn["role"] == "assistant")]
    return tuple(stretches)
