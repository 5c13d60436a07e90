"""A model's own vision tower, as transformers computes it. It is frozen, so it runs before the trainer does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tp.errors import InputError
from tp.trainer.batch import Media
from tp.trainer.stored import Safetensors

_LANGUAGE_MODEL = ("language_model.", "text_model.")


class VisionTower:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoConfig, AutoModel
        from transformers.initialization import no_init_weights

        config = AutoConfig.from_pretrained(folder)
        # The whole model's own methods do the work, around a language model that is as good as absent.
        config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        with no_init_weights():
            self._model = AutoModel.from_config(config, dtype=dtype).requires_grad_(False).eval()
        stored = Safetensors(folder)
        shapes = stored.shapes()
        for name, tensor in self._model.state_dict().items():
            if not name.startswith(_LANGUAGE_MODEL):
                key = name if name in shapes else f"model.{name}"
                if shapes.get(key) != tensor.shape:
                    raise InputError(f"the model's {key} is missing, or not as config.json implies; save it again")
                tensor.copy_(stored.read(key))
        self._model.to(device)
        self._device = device

    @torch.no_grad()
    def embed(self, ids: Sequence[int], images: Sequence[Mapping[str, Any]]) -> Media:
        """``images`` has the processor's arrays for each image of one sample. The result is on the host."""
        tokens = torch.tensor([ids])
        is_image = tokens == self._model.config.image_token_id
        features = torch.cat([self._features(arrays) for arrays in images], 1)
        if features.shape[1] != (count := int(is_image.sum())):
            raise InputError(
                f"the vision tower made {features.shape[1]} vectors for {count} image tokens; "
                "check that the processor and its options suit the model"
            )
        coordinates = None
        if hasattr(self._model, "get_rope_index"):
            grids = torch.cat([torch.as_tensor(arrays["image_grid_thw"]) for arrays in images])
            found = self._model.get_rope_index(tokens, mm_token_type_ids=is_image.int(), image_grid_thw=grids)
            coordinates = found[0][:, 0].T
        return Media(is_image[0].nonzero()[:, 0], features, coordinates)

    def _features(self, arrays: Mapping[str, Any]) -> torch.Tensor:
        inputs = {name: torch.as_tensor(array).to(self._device) for name, array in arrays.items()}
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat(list(level)) for level in levels]).cpu()
