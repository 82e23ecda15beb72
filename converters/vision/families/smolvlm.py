"""SmolVLM and Idefics3: SigLIP on a grid of square tiles, whose patches are then joined in squares."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from converters.vision import siglip
from converters.vision.families import VisionFamily
from converters.vision.operators import Operators, Value
from litert_executor.bundle import contract
from litert_executor.images.settings import ImageSettings

_AROUND = "<fake_token_around_image>"
_WHOLE = f"{_AROUND}<global-img>"


class SmolVlm(VisionFamily):
    classes: ClassVar = {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"}
    defaults: ClassVar = {
        "resample": 1,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1456},
        "do_resize": True,
        "do_image_splitting": True,
    }
    litert_lm_type = "generic_model"

    def settings(self) -> ImageSettings:
        size = self.vision.image_size
        return ImageSettings(
            "grid" if self.processor["do_image_splitting"] else "whole",
            tile_size=(size, size),
            tile_rows=(size // self.vision.patch_size // self.config.scale_factor) ** 2,
            longest_edge=self.processor["size"]["longest_edge"] if self.processor["do_resize"] else 0,
            markers=[self.token_text(self.config.image_token_id)],
            closing=_AROUND,
            tile_label=_AROUND + "<row_{row}_col_{column}>",
            row_end="\n",
            overview_label=f"\n{_WHOLE}",
            whole_label=_WHOLE,
            token=self.config.image_token_id,
            **self.processor.pixel_settings(),
        )

    def write_encoder(self, ops: Operators) -> None:
        siglip.write_square_encoder(ops, self.vision, self.processor)

    def adapt(self, ops: Operators, features: Value) -> Value:
        factor = self.config.scale_factor
        side = self.vision.image_size // self.vision.patch_size // factor
        squares = features.reshape(side, factor, side, -1).transpose(0, 2, 1, 3).reshape(side * side, -1)
        return ops.linear("connector.modality_projection.proj", squares)

    def reference_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        pixels = torch.tensor(self.processor.normalized(inputs[contract.IMAGES]))
        return {"pixel_values": pixels.permute(2, 0, 1)[None, None]}

    def describe_to_litert_lm(self, fields: Any) -> None:
        """It cuts no tiles, so there the model sees only the whole image."""
        (marker,) = self.settings().markers
        fields.image_enabled = True
        fields.delimiter_regex = f"({marker})"
        fields.image_token_regex = marker
        fields.image_tensor_width = fields.image_tensor_height = self.vision.image_size
        fields.image_prefix = _WHOLE
        fields.image_suffix = _AROUND


FAMILY = SmolVlm
