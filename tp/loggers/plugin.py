"""Registers the built-in loggers."""

from tp.extend.hooks import hookimpl
from tp.extend.logger import Logger


@hookimpl
def tp_loggers() -> list[Logger]:
    return [
        Logger(
            name="wandb",
            summary="Weights & Biases",
            writer="tp.loggers.wandb:WandbWriter",
            options="tp.loggers.options:WandbOptions",
            requires="wandb",
        ),
        Logger(
            name="tensorboard",
            summary="TensorBoard's event files",
            writer="tp.loggers.tensorboard:TensorboardWriter",
            options="tp.loggers.options:TensorboardOptions",
            requires="tensorboard",
        ),
    ]
