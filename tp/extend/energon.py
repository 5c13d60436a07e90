"""The two steps from a sample in an Energon shard to tokens: a cooker reads it, and a task encoder encodes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """As chat templates take them. A part ``{"type": "image"}`` stands for the next of `images`."""
    images: Sequence[bytes] = ()
    """The image files' contents."""
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    trained: list[bool]
    """For each id, whether the model learns to predict it."""
    images: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    """For each image, the arrays that the model's processor made for the vision tower."""


@dataclass(frozen=True, kw_only=True)
class EnergonComponent:
    """Code is named by import path (``package.module:name``), so that listing a component loads none of it."""

    name: str
    function: str
    summary: str = ""
    options: str | None = None
    """The `Section` that declares its options. Importing it must not import torch."""
    families: tuple[str, ...] | None = None
    """The values of ``model_family`` that it supports; None is all."""


class Cooker(EnergonComponent):
    """``function`` takes a sample's files, as bytes by their extension, and returns a `Conversation`.

    It gets each option as a keyword argument. `tp validate` calls it on a few samples, so it must not import torch.
    """


class TaskEncoder(EnergonComponent):
    """``function`` is a subclass of `GenericSFT`, which overrides ``encode``, ``pack`` or both.

    It is constructed with the model's `Processor`, and each option as a keyword argument.
    """
