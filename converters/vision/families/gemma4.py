"""Gemma 4: its own encoder, with a rope along each axis, on an image that keeps its proportions."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray
from torch import Tensor

from converters.vision.families import TOWER, VisionFamily
from converters.vision.operators import Operators, Value
from converters.vision.patches import Patches
from litert_executor.bundle import contract
from litert_executor.images.settings import ImageSettings

_Rope = tuple[Value, Value]  # cosines and sines, [patches, 1, 2 axes, head size / 4]


class Gemma4(VisionFamily):
    classes: ClassVar = {"gemma4": "Gemma4ForConditionalGeneration"}
    defaults: ClassVar = {"resample": 3, "do_normalize": False, "max_soft_tokens": 280}
    litert_lm_type = "gemma4"

    def settings(self) -> ImageSettings:
        text = self.config.text_config
        return ImageSettings(
            "patches",
            tile_rows=self.processor["max_soft_tokens"],
            patch_size=self.vision.patch_size,
            pooling=self.vision.pooling_kernel_size,
            markers=[self.token_text(self.config.image_token_id)],
            opening=self.token_text(self.config.boi_token_id),
            closing=self.token_text(self.config.eoi_token_id),
            token=self.config.image_token_id,
            filler_token=text.pad_token_id or 0,
            bidirectional="sliding" if text.use_bidirectional_attention == "vision" else "",
            **self.processor.pixel_settings(),
        )

    def write_encoder(self, ops: Operators) -> None:
        side = self.vision.pooling_kernel_size
        patches = Patches.inputs(ops, self._patch_count, self.vision.patch_size)
        centred = self.processor.normalized(patches.pixels) * 2 - 1
        x = ops.linear(f"{TOWER}.patch_embedder.input_proj", centred, is_exact=True)
        tables = ops.read(f"{TOWER}.patch_embedder.position_embedding_table")[:, : self._patch_count // side]
        for table, positions in zip(tables, (patches.columns, patches.rows), strict=True):
            x = x + ops.constant(table).rows_at(positions.reshape(-1))
        rope = self._rope(ops, patches)
        for index in range(self.vision.num_hidden_layers):
            x = self._layer(ops, f"{TOWER}.encoder.layers.{index}", x, rope, patches.mask)

        # transformers multiplies by this before it standardizes. Dividing the bias keeps within float16's range.
        factor = self.vision.hidden_size**0.5
        pooled = patches.in_squares(x, side).reduce(Kind.MEAN, 1).reshape(1, -1, x.shape[-1])
        if self.vision.standardize:
            pooled = (pooled - ops.read(f"{TOWER}.std_bias") / factor) * (ops.read(f"{TOWER}.std_scale") * factor)
        ops.output(contract.FEATURES, pooled)

        across, down = patches.sizes()
        operands = [ops.constant(np.arange(pooled.shape[1])[None] + 0.5), across * down / side**2]
        ops.output("mask", ops.run(Kind.LESS, operands, pooled.shape[:2], kind=TensorType.BOOL))  # for LiteRT-LM

    def adapt(self, ops: Operators, features: Value) -> Value:
        epsilon = self.vision.rms_norm_eps / (1 if self.vision.standardize else self.vision.hidden_size)
        return ops.linear("embed_vision.embedding_projection", ops.rms_norm(features, epsilon))

    def end_embedding(self) -> Tensor:
        return self.embedding_of(self.config.eoi_token_id)

    def reference_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        return {
            "pixel_values": torch.tensor(self.processor.normalized(inputs[contract.IMAGES]))[None],
            "image_position_ids": torch.tensor(inputs[contract.PATCH_POSITIONS])[None],
        }

    def describe_to_litert_lm(self, fields: Any) -> None:
        fields.start_of_image_token.token_str = self.token_text(self.config.boi_token_id)
        fields.end_of_image_token.token_str = self.token_text(self.config.eoi_token_id)
        fields.patch_width = fields.patch_height = self.vision.patch_size
        fields.pooling_kernel_size = self.vision.pooling_kernel_size
        fields.max_num_patches = self._patch_count

    @property
    def _patch_count(self) -> int:
        return int(self.processor["max_soft_tokens"] * self.vision.pooling_kernel_size**2)

    def _layer(self, ops: Operators, name: str, x: Value, rope: _Rope, mask: Value) -> Value:
        def norm(part: str, x: Value) -> Value:
            return ops.rms_norm(x, self.vision.rms_norm_eps) * ops.read(f"{name}.{part}.weight")

        def linear(part: str, x: Value) -> Value:
            return _clipped(
                ops,
                f"{name}.{part}.output",
                ops.linear(f"{name}.{part}.linear", _clipped(ops, f"{name}.{part}.input", x)),
            )

        normed = norm("input_layernorm", x)
        queries, keys, values = (
            linear(f"self_attn.{kind}_proj", normed).reshape(x.shape[0], -1, self.vision.head_dim) for kind in "qkv"
        )
        queries = _rotated(norm("self_attn.q_norm", queries), rope)
        keys = _rotated(norm("self_attn.k_norm", keys), rope)
        mixed = ops.attention(queries, keys, ops.rms_norm(values, self.vision.rms_norm_eps), mask)
        x = x + norm("post_attention_layernorm", linear("self_attn.o_proj", mixed))

        normed = norm("pre_feedforward_layernorm", x)
        gate = ops.activation(self.vision.hidden_activation, linear("mlp.gate_proj", normed))
        return x + norm("post_feedforward_layernorm", linear("mlp.down_proj", gate * linear("mlp.up_proj", normed)))

    def _rope(self, ops: Operators, patches: Patches) -> _Rope:
        steps = np.linspace(0, 1, self.vision.head_dim // 4, endpoint=False)
        positions = ops.concatenate([patches.columns, patches.rows], 1).reshape(-1, 1, 2, 1)
        angles = positions * self.vision.rope_parameters["rope_theta"] ** -steps
        return angles.each(Kind.COS), angles.each(Kind.SIN)


def _clipped(ops: Operators, name: str, x: Value) -> Value:
    if not ops.has(f"{name}_min"):
        return x
    low, high = (float(ops.read(f"{name}_{end}")) for end in ("min", "max"))
    return x.at_least(low).at_most(high) if np.isfinite([low, high]).any() else x


def _rotated(x: Value, rope: _Rope) -> Value:
    cos, sin = rope
    quarter = x.shape[-1] // 4
    by_axis = x.reshape(*x.shape[:2], 2, 2 * quarter)
    first, second = by_axis.narrow(3, 0, quarter), by_axis.narrow(3, quarter, quarter)
    return x.ops.concatenate([first * cos - second * sin, second * cos + first * sin], 3).reshape(*x.shape)


FAMILY = Gemma4
