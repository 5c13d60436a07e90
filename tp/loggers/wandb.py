"""Weights & Biases."""

import os
import re
from collections.abc import Mapping
from typing import Literal

import wandb

from tp.extend.logger import LoggedRun


class WandbWriter:
    def __init__(
        self,
        run: LoggedRun,
        *,
        project: str | None,
        entity: str | None,
        name: str | None,
        id: str | None,
        tags: list[str],
        mode: Literal["online", "offline"] | None,
    ) -> None:
        self._run = wandb.init(
            id=id or run.key,
            resume="allow",
            reinit="finish_previous",
            dir=run.dir,
            project=project or os.environ.get("WANDB_PROJECT") or re.sub(r"[/\\#?%:]", "-", run.project)[:128],
            entity=entity,
            name=name or run.name,
            group=run.sweep,
            job_type=run.experiment[:64],
            tags=tags or None,
            mode=mode,
            config=dict(run.config),
            allow_val_change=True,
            # What it would capture is this process's, not the job's.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True),
        )
        # W&B drops whatever is logged below its own step count, as the steps after a restart would be.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def rewind(self, step: int) -> None:
        """W&B keeps what it has been sent, so a step that is taken again has two points."""

    def close(self, outcome: str) -> None:
        if outcome == "requeued":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(outcome in ("failed", "requeued")))
