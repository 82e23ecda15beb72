"""LFM2-VL: SigLIP 2 on tiles of any proportions, whose patches are joined in squares and go through an MLP."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray
from torch import Tensor

from converters.vision import siglip
from converters.vision.families import TOWER, VisionFamily
from converters.vision.operators import Operators, Value
from converters.vision.patches import Patches
from litert_executor.bundle import contract
from litert_executor.images.settings import ImageSettings

_PROJECTOR = "multi_modal_projector"
_PROJECTOR_EPSILON = 1e-5  # torch's default


class Lfm2Vl(VisionFamily):
    classes: ClassVar = {"lfm2_vl": "Lfm2VlForConditionalGeneration"}
    defaults: ClassVar = {
        "resample": 2,
        "image_mean": 0.5,
        "image_std": 0.5,
        "do_image_splitting": True,
        "min_tiles": 2,
        "max_tiles": 10,
        "use_thumbnail": True,
        "min_image_tokens": 64,
        "max_image_tokens": 256,
        "tile_size": 512,
        "max_pixels_tolerance": 2.0,
    }
    required: ClassVar = {"use_image_special_tokens": True}
    litert_lm_type = ""  # its encoder there takes only squares, without positions

    def settings(self) -> ImageSettings:
        processor = self.processor
        size = processor["tile_size"]
        splits = processor["do_image_splitting"]
        return ImageSettings(
            "adaptive",
            tile_size=(size, size),
            tile_rows=(size // self.vision.patch_size // self.config.downsample_factor) ** 2 if splits else 0,
            patch_size=self.vision.patch_size,
            pooling=self.config.downsample_factor,
            row_range=(processor["min_image_tokens"], processor["max_image_tokens"]),
            tile_range=(processor["min_tiles"], processor["max_tiles"]) if splits else (1, 1),
            tolerance=processor["max_pixels_tolerance"],
            has_overview=processor["use_thumbnail"],
            markers=[self.token_text(self.config.image_token_id)],
            opening="<|image_start|>",
            closing="<|image_end|>",
            tile_label="<|img_row_{row}_col_{column}|>",
            overview_label="<|img_thumbnail|>",
            token=self.config.image_token_id,
            **processor.pixel_settings(),
        )

    def write_encoder(self, ops: Operators) -> None:
        settings = self.settings()
        count = max(settings.tile_rows, settings.row_range[1]) * settings.pooling**2
        patches = Patches.inputs(ops, count, settings.patch_size)
        x = ops.linear(f"{TOWER}.embeddings.patch_embedding", self.processor.normalized(patches.pixels), is_exact=True)
        x = siglip.encode(ops, x + _resized_positions(ops, patches), self.vision, patches.mask)
        squares = patches.in_squares(x, settings.pooling)
        ops.output(contract.FEATURES, squares.reshape(1, squares.shape[0], -1))

    def adapt(self, ops: Operators, features: Value) -> Value:
        if ops.has(f"{_PROJECTOR}.layer_norm.weight"):
            features = ops.layer_norm(f"{_PROJECTOR}.layer_norm", features, _PROJECTOR_EPSILON)
        wide = ops.activation(self.config.projector_hidden_act, ops.linear(f"{_PROJECTOR}.linear_1", features))
        return ops.linear(f"{_PROJECTOR}.linear_2", wide)

    def reference_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        patches = torch.tensor(self.processor.normalized(inputs[contract.IMAGES]))[None]
        return {
            "pixel_values": patches,
            "spatial_shapes": torch.tensor(inputs[contract.PATCH_POSITIONS][-1] + 1).flip(0)[None],
            "pixel_attention_mask": torch.ones(patches.shape[:2], dtype=torch.int32),
        }

    def describe_to_litert_lm(self, fields: Any) -> None:
        """It has no type to fill in."""


def _resized_positions(ops: Operators, patches: Patches) -> Value:
    """The square table of position embeddings, resized to the image's patches by an antialiased bilinear filter."""
    table = ops.read(f"{TOWER}.embeddings.position_embedding.weight")
    side = math.isqrt(len(table))

    def weights(positions: Value, size: Value) -> Value:
        scale = ops.constant(side) / size
        distances = ((positions + 0.5) * scale - (np.arange(side) + 0.5)).each(Kind.ABS)
        unscaled = (scale.at_least(1) - distances).at_least(0)
        return unscaled / unscaled.reduce(Kind.SUM, 1)

    across, down = patches.sizes()
    both = weights(patches.rows, down).reshape(-1, side, 1) * weights(patches.columns, across).reshape(-1, 1, side)
    return ops.project(both.reshape(-1, side * side), table.T.contiguous(), is_exact=True)


FAMILY = Lfm2Vl
