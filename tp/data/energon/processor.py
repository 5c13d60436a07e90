"""A conversation with images ▶ token ids and pixels, by the model's own Hugging Face processor."""

import json
from collections.abc import Mapping
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any

from tp.data.example import Example
from tp.data.rows import BadRow
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError, suggest
from tp.extend.energon import Conversation, Encoded

_OPTIONS = "data.energon.task_encoder.options.images"


def open_image(content: bytes) -> Any:
    """Upright and in RGB, as a viewer shows it. What is transparent becomes white."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = ImageOps.exif_transpose(Image.open(BytesIO(content)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # each decoder has errors of its own
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        raise BadRow(f"has an image that cannot be read ({cause}); replace it") from None


class Processor:
    """``folder`` has the image processor's files, and is None for a model that gets only text."""

    def __init__(self, tokenizer: ChatTokenizer, folder: Path | None, last_only: bool = False) -> None:
        self.tokenizer, self._last_only = tokenizer, last_only
        self._processor = folder and _load(folder)
        tokenizer.shows_images = folder is not None

    def encode(self, conversation: Conversation, **image_options: Any) -> Encoded:
        """The template puts one token for each image, and the processor says which tokens take its place."""
        example = Example(conversation.messages, tools=conversation.tools, origin="its messages")
        tokens = self.tokenizer.conversation(example, self._last_only)
        if not self._processor:
            return Encoded(tokens.ids, tokens.trained)
        places = [at for at, token in enumerate(tokens.ids) if token == self._processor.image_token_id]
        if len(places) != len(conversation.images):
            raise BadRow(
                f"has {len(conversation.images)} image(s), but {self._processor.image_token} is {len(places)} time(s) "
                "in its text; remove that from the messages, or choose a chat template that shows images"
            )
        made = [self._process(open_image(content), image_options) for content in conversation.images]
        ids = list(tokens.ids)
        trained = list(tokens.trained)
        for at, (stand_ins, _) in reversed(list(zip(places, made, strict=True))):
            ids[at : at + 1], trained[at : at + 1] = stand_ins, [False] * len(stand_ins)
        return Encoded(ids, trained, [arrays for _, arrays in made])

    def check_options(self, image_options: Mapping[str, Any]) -> None:
        """transformers only warns of an argument that it does not know."""
        if not image_options:
            return
        if not self._processor:
            raise InputError(f"{_OPTIONS} is set, and model_family is text; remove it")
        from PIL import Image

        known = self._processor.image_processor.valid_kwargs.__annotations__
        for name in image_options.keys() - known.keys():
            raise InputError(f"{_OPTIONS}: the image processor has no argument {name}; {suggest(name, known)}")
        try:
            self._process(Image.new("RGB", (96, 64)), image_options)
        except Exception as error:
            raise InputError(f"{_OPTIONS}: the image processor refuses these: {' '.join(str(error).split())}") from None

    def fingerprint(self) -> str:
        """Changes with anything that changes the tokens."""
        images = self._processor and self._processor.image_processor.to_dict()
        made_of = [self.tokenizer.fingerprint(), images, self._last_only]
        return sha256(json.dumps(made_of, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def _process(self, image: Any, options: Mapping[str, Any]) -> tuple[list[int], dict[str, Any]]:
        processor: Any = self._processor
        made = processor(
            text=[processor.image_token],
            images=[image],
            text_kwargs={"add_special_tokens": False, "return_tensors": "np"},
            images_kwargs={**options, "return_tensors": "np"},
        )
        arrays = {name: made[name] for name in processor.image_processor.model_input_names if name in made}
        return made["input_ids"][0].tolist(), arrays


def _load(folder: Path) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoConfig

    try:
        whole: Any = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]

        class WithoutVideo(whole):  # a video processor would need torchvision
            @classmethod
            def get_attributes(cls) -> list[str]:
                return ["image_processor", "tokenizer"]

        return WithoutVideo.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot load the processor in {folder} ({cause}); save it there with the model") from None
