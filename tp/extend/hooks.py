"""The pluggy hooks. Each returns a list of components, and a component has a ``name``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tp.extend.data_layout import DataLayout
    from tp.extend.energon import Cooker, TaskEncoder
    from tp.extend.environment import Environment
    from tp.extend.family import ModelFamily
    from tp.extend.logger import Logger
    from tp.extend.recipe import Recipe
    from tp.extend.reward import Reward
    from tp.extend.selfplay import SelfPlayComponent

hookimpl = pluggy.HookimplMarker("tp")
_hookspec = pluggy.HookspecMarker("tp")


@_hookspec
def tp_recipes() -> list[Recipe]:
    """The training methods that a plugin provides."""
    return []


@_hookspec
def tp_rewards() -> list[Reward]:
    """The rewards that a plugin provides."""
    return []


@_hookspec
def tp_environments() -> list[Environment]:
    """The environments that a plugin provides."""
    return []


@_hookspec
def tp_selfplay() -> list[SelfPlayComponent]:
    """The samplers, buffers, prompt templates and reward transformations that a plugin gives self-play."""
    return []


@_hookspec
def tp_data_layouts() -> list[DataLayout]:
    """The layouts of rows that a plugin teaches tp to read."""
    return []


@_hookspec
def tp_cookers() -> list[Cooker]:
    """The readers of Energon samples that a plugin provides."""
    return []


@_hookspec
def tp_task_encoders() -> list[TaskEncoder]:
    """The encoders of Energon samples that a plugin provides."""
    return []


@_hookspec
def tp_loggers() -> list[Logger]:
    """The tracking tools that a plugin can send metrics to."""
    return []


@_hookspec
def tp_model_families() -> list[ModelFamily]:
    """The model architectures that a plugin teaches the trainer."""
    return []
