"""Whether a run could go on from its checkpoint, and whether a new one could start from another's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tp.config.schema import Finding
from tp.config.writer import inline
from tp.data.splits import Splits
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.inspection.steps import loop_key, total_steps
from tp.lab.resolve import Resolved
from tp.lab.snapshot import Snapshot
from tp.loop.undeclared import as_method
from tp.models.shapes import known_shape
from tp.models.shards import weight_map
from tp.runs.checkpoints import Checkpoint
from tp.runs.records import Origin
from tp.runs.run import Run
from tp.runs.status import status
from tp.trainer.schedule import rate_change

_START_ANEW = "restore it, or start a new run with --init-from"


def resume_findings(
    resolved: Resolved, run: Run, saved: Checkpoint, splits: Splits | None, *, accepts_data: bool
) -> Iterator[Finding]:
    completed = status(run).state == "completed"
    method = as_method(resolved.config)
    if method is None or "trainer" not in saved.state:
        return
    loop = method.requirements().loop
    key = loop_key(resolved.config, loop)
    if method.policy.hf_config_overrides != saved.state["trainer"].get("hf_config_overrides", {}):
        yield Finding("policy.hf_config_overrides", f"has changed since the checkpoint; {_START_ANEW}")
    if shape := method.policy.known_shape(resolved.context):
        adapter = method.policy.lora_cfg.adapter(shape)
        if saved.state["trainer"]["adapter"] != (adapter and asdict(adapter) | {"modules": list(adapter.modules)}):
            yield Finding("policy.lora_cfg", f"has changed since the checkpoint; {_START_ANEW}")
    if completed and saved.step >= loop.max_num_steps:
        yield Finding(key and f"{key}max_num_steps", f"the run has taken {saved.step} steps already; ask for more")
    total = total_steps(method, splits)
    if total and (change := rate_change(method.policy, saved.step, run.progress().total, total)):
        yield Finding("policy.megatron_cfg.scheduler", change, warning=True)
    position = saved.state.get("data") or {}
    if not (splits and splits.epoch_rows and method.data and {"rows", "position", "seed"} <= position.keys()):
        return
    # The rows of a skimmed source are counted to within a few.
    if splits.is_whole and position["rows"] != splits.train.fingerprint and not accepts_data:
        fix = "restore it, or go on at the same position with --accept-changes"
        yield Finding("data", f"the training data has changed since the checkpoint; {fix}")
    elif position["seed"] != (loop.seed if method.data.shuffle else None):
        yield Finding(f"{key}seed", f"the seed or shuffling has changed since the checkpoint; {_START_ANEW}")
    elif completed and position["position"] >= loop.max_num_epochs * splits.epoch_rows * (
        1 if splits.is_whole else 0.99
    ):
        used = f"the run has used all {loop.max_num_epochs} epoch(s) of its data, so it would train nothing"
        yield Finding(f"{key}max_num_epochs", f"{used}; raise this too")


def origin_findings(resolved: Resolved, origin: Origin) -> Iterator[Finding]:
    """``--init-from`` takes the weights of a model of the same shape."""
    source = Run(Path(origin.dir))
    if source.record.entry:
        return
    method = as_method(resolved.config)
    values = source.config().values
    name = values.get("policy", {}).get("model_name") or values.get("model_name")
    if method and source.record.method == "tp/rm" and method.requirements().head != "scalar":
        message = f"--init-from {source.id} is a reward model, which writes no text; export it, and use it as a reward"
        yield Finding("", message)
        return
    overrides = values.get("policy", {}).get("hf_config_overrides") or {}
    if method and overrides and overrides != method.policy.hf_config_overrides:
        message = f"differs from {inline(overrides)}, with which {source.id} was trained; set that to keep its model"
        yield Finding("policy.hf_config_overrides", message, warning=True)
    if method is None or not isinstance(name, str) or "${" in name or name == method.policy.model_name:
        return
    with suppress(InputError, OSError):  # the other run's model may have moved
        theirs = known_shape(name, Snapshot.read(source.home / "snapshot").context())
        ours = known_shape(method.policy.model_name, resolved.context)
        if ours and theirs and _sizes(ours) != _sizes(theirs):
            message = f"--init-from {source.id} has trained {name}, which has other tensors; name that model"
            yield Finding("policy.model_name", message)


def _sizes(shape: ModelShape) -> list[int]:
    return [weight.size for weight in weight_map(shape)]
