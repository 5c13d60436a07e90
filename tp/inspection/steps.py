"""The settings that count steps, against the steps that the data allows."""

from collections.abc import Iterator

from tp.config.node import dotted
from tp.config.schema import Finding, Section
from tp.config.validation import sections
from tp.data.splits import Splits
from tp.loop.config import LoopConfig
from tp.loop.method import MethodConfig

ENDLESS = 100_000
"""From here on, max_num_steps stands for "until the data ends"."""
_WORTH_SAVING = 20
_SCHEDULER = "policy.megatron_cfg.scheduler"


def loop_key(config: Section, loop: LoopConfig) -> str:
    """With its dot, such as ``grpo.``."""
    return next((f"{dotted(key)}." for key, section in sections(config) if section is loop), "")


def total_steps(method: MethodConfig, splits: Splits | None) -> int | None:
    """As the training loop counts them, where that can be told here."""
    loop, size = method.requirements().loop, method._rows_in_a_step()
    if method.data is None:
        return loop.max_num_steps
    if not (splits and splits.is_whole and size):
        return None
    return min(loop.max_num_steps, steps_of_data(loop, len(splits.train), size))


def steps_of_data(loop: LoopConfig, rows: int, rows_in_a_step: int) -> int:
    return -(-loop.max_num_epochs * rows // rows_in_a_step)


def step_findings(method: MethodConfig, key: str, splits: Splits | None, dropped: float) -> Iterator[Finding]:
    """``dropped`` is the share of the rows that are too long."""
    loop = method.requirements().loop
    size = method._rows_in_a_step()
    total = loop.max_num_steps
    if splits and size and splits.epoch_rows:
        rows = round(splits.epoch_rows * (1 - dropped))
        allowed = steps_of_data(loop, rows, size)
        total = min(total, allowed)
        if allowed < loop.max_num_steps < ENDLESS:
            data = f"{loop.max_num_epochs} epoch(s) of {rows:,} rows, at {size} a step, end after {allowed}"
            fix = f"raise {key}max_num_epochs to {-(-loop.max_num_steps * size // max(1, rows))}"
            yield Finding(f"{key}max_num_steps", f"asks for {loop.max_num_steps} steps, and {data}; {fix}", True)
        elif loop.max_num_epochs * rows < size:
            yield Finding("data", f"has {rows} row(s), and a step takes {size}, so the run is one short step", True)
    elif splits or method.data:
        total = min(total, ENDLESS)
    if 0 < total < ENDLESS:
        yield from _schedule(method, total)
        if not method.checkpointing.enabled and total >= _WORTH_SAVING:
            yield Finding("checkpointing.enabled", f"is false, so {total} steps will leave no weights", warning=True)
    if splits:
        yield from _validation(method, loop, key, splits, total)


def _schedule(method: MethodConfig, total: int) -> Iterator[Finding]:
    schedule = method.policy.megatron_cfg.scheduler
    if schedule.lr_warmup_iters > total or schedule.lr_warmup_iters == total > 1:
        message = f"is {schedule.lr_warmup_iters}, and the run has {total} step(s), all in the warm-up; lower it"
        yield Finding(f"{_SCHEDULER}.lr_warmup_iters", message, warning=True)
    end = schedule.lr_decay_iters
    if end and schedule.lr_decay_style != "constant" and not schedule.min_lr and end < 0.9 * total:
        message = f"is {end}, so the last {total - end} of {total} steps have a learning rate of 0; set it to null"
        yield Finding(f"{_SCHEDULER}.lr_decay_iters", message, warning=True)


def _validation(method: MethodConfig, loop: LoopConfig, key: str, splits: Splits, total: int) -> Iterator[Finding]:
    saving = method.checkpointing
    ranks_by_it = (saving.metric_name or "").startswith("val/") and saving.enabled
    if splits.validation is None:
        asked = [
            f"{key}{name}"
            for name in ("val_period", "val_at_start")
            if name in loop.model_fields_set and getattr(loop, name)
        ]
        if ranks_by_it and "keep_top_k" in saving.model_fields_set and saving.keep_top_k:
            asked.append("checkpointing.keep_top_k")
        for name in asked[:1]:
            yield Finding(name, "needs validation data, and there is none; set data.validation or data.holdout", True)
    elif not (loop.val_at_end or loop.val_at_start or 0 < loop.val_period <= total):
        message = f"is {loop.val_period}, and val_at_end is false, so the validation data is never used"
        yield Finding(f"{key}val_period", message, warning=True)
