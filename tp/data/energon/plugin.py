"""Registers the built-in cooker and task encoder."""

from tp.extend.energon import Cooker, TaskEncoder
from tp.extend.hooks import hookimpl


@hookimpl
def tp_cookers() -> list[Cooker]:
    return [
        Cooker(
            name="generic_conversation",
            function="tp.data.energon.cooker:generic_conversation",
            summary="Reads messages, images and tools from a sample's JSON file",
            options="tp.data.energon.cooker:ConversationOptions",
        )
    ]


@hookimpl
def tp_task_encoders() -> list[TaskEncoder]:
    return [
        TaskEncoder(
            name="generic_sft",
            function="tp.data.energon.encoder:GenericSFT",
            summary="Encodes with the model's own processor, and packs the longest samples first",
            options="tp.data.energon.encoder:SFTOptions",
        )
    ]
