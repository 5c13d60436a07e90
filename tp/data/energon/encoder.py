"""The built-in task encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

from tp.config.schema import Section, setting
from tp.data.energon.processor import Processor
from tp.extend.energon import Conversation, Encoded


class SFTOptions(Section):
    images: dict[str, Any] = setting({}, "Arguments of the model's image processor, such as size.")


class GenericSFT:
    """Its methods run in the loader's workers, and again for the same samples when a run is resumed."""

    def __init__(self, processor: Processor, images: Mapping[str, Any] | None = None) -> None:
        self.processor = processor
        self.image_options = dict(images or {})
        processor.check_options(self.image_options)

    def encode(self, conversation: Conversation) -> Encoded:
        return self.processor.encode(conversation, **self.image_options)

    def pack(self, lengths: Sequence[int], limit: int) -> list[list[int]]:
        """Each index into ``lengths`` goes into one pack: the longest first, into the first pack that has room."""
        packs: list[list[int]] = []
        room: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            place = next((i for i, free in enumerate(room) if free >= lengths[index]), len(packs))
            if place == len(packs):
                packs.append([])
                room.append(limit)
            packs[place].append(index)
            room[place] -= lengths[index]
        return sorted(packs, key=lambda pack: pack[0])  # as shuffled, or a run would see long samples first
