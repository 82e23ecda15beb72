"""Gemma 3: SigLIP on one square, whose patches are averaged in squares. An image's rows all see each other."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray
from torch import Tensor

from converters.vision import siglip
from converters.vision.families import VisionFamily
from converters.vision.operators import Operators, Value
from litert_executor.bundle import contract
from litert_executor.images.settings import ImageSettings


class Gemma3(VisionFamily):
    classes: ClassVar = {"gemma3": "Gemma3ForConditionalGeneration"}
    defaults: ClassVar = {"resample": 2, "image_mean": 0.5, "image_std": 0.5}
    required: ClassVar = {"do_pan_and_scan": False}
    litert_lm_type = "gemma3"

    def settings(self) -> ImageSettings:
        start, end = map(self.token_text, (self.config.boi_token_id, self.config.eoi_token_id))
        return ImageSettings(
            "whole",
            tile_size=(self.vision.image_size,) * 2,
            tile_rows=self.config.mm_tokens_per_image,
            markers=[start],
            opening=f"\n\n{start}",
            closing=f"{end}\n\n",
            token=min(self.config.image_token_id, self.checkpoint.spec.vocabulary_size - 1),
            bidirectional="all",
            **self.processor.pixel_settings(),
        )

    def write_encoder(self, ops: Operators) -> None:
        siglip.write_square_encoder(ops, self.vision, self.processor)

    def adapt(self, ops: Operators, features: Value) -> Value:
        side = math.isqrt(self.config.mm_tokens_per_image)
        factor = math.isqrt(features.shape[0]) // side
        by_column = features.reshape(side, factor, -1).reduce(Kind.MEAN, 1)
        pooled = by_column.reshape(side * side, factor, -1).reduce(Kind.MEAN, 1).reshape(side * side, -1)
        gains = 1 + ops.read("multi_modal_projector.mm_soft_emb_norm.weight")
        normed = ops.rms_norm(pooled, self.vision.layer_norm_eps) * gains
        rows = ops.project(normed, ops.read("multi_modal_projector.mm_input_projection_weight").T.contiguous())
        # LiteRT-LM takes the token that ends an image from here. We have it from the text.
        return ops.concatenate([rows, ops.constant(self.embedding_of(self.config.eoi_token_id))], 0)

    def reference_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        return {"pixel_values": torch.tensor(self.processor.normalized(inputs[contract.IMAGES])).permute(2, 0, 1)[None]}

    def describe_to_litert_lm(self, fields: Any) -> None:
        fields.start_of_image_token.token_str = self.token_text(self.config.boi_token_id)
        fields.end_of_image_token.token_str = self.token_text(self.config.eoi_token_id)
        fields.image_tensor_width = fields.image_tensor_height = self.vision.image_size


FAMILY = Gemma3
