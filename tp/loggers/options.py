"""The options of the built-in loggers."""

from typing import Literal

from tp.config.schema import Section, setting


class WandbOptions(Section):
    project: str | None = setting(None, "The W&B project; null is WANDB_PROJECT, or else the run's.", min_length=1)
    entity: str | None = setting(None, "The W&B team or user; null is your default.", min_length=1)
    name: str | None = setting(None, "The name shown in W&B; null is the run's id.", min_length=1)
    id: str | None = setting(None, "A W&B run to go on logging to; null is one of this run's own.", min_length=1)
    tags: list[str] = setting([], "Tags of the W&B run.")
    mode: Literal["online", "offline"] | None = setting(
        None, "Offline keeps it in the run directory, for `wandb sync`; null is WANDB_MODE, or else online."
    )


class TensorboardOptions(Section):
    log_dir: str | None = setting(
        None, "An absolute folder that gets one folder a run; null is tensorboard/ in the run's own.", pattern="^[/~]"
    )
