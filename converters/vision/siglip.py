"""SigLIP, the vision transformer of SmolVLM, Gemma 3 and LFM2-VL."""

from typing import Any

from converters.vision.families import TOWER, Processor
from converters.vision.operators import Operators, Value
from litert_executor.bundle import contract


def write_square_encoder(ops: Operators, config: Any, processor: Processor) -> None:
    """For an image of a fixed size."""
    size = config.patch_size
    side = config.image_size // size
    pixels = ops.input(contract.IMAGES, [1, config.image_size, config.image_size, 3])
    covered = pixels.narrow(1, 0, side * size).narrow(2, 0, side * size)
    patches = covered.reshape(side, size, side, 3 * size).transpose(0, 2, 1, 3).reshape(side * side, -1)
    kernel = ops.read(f"{TOWER}.embeddings.patch_embedding.weight").permute(0, 2, 3, 1).flatten(1)
    bias = ops.read(f"{TOWER}.embeddings.patch_embedding.bias")
    x = ops.project(processor.normalized(patches), kernel, bias, is_exact=True)
    x = encode(ops, x + ops.read(f"{TOWER}.embeddings.position_embedding.weight"), config, mask=None)
    ops.output(contract.FEATURES, x.reshape(1, *x.shape))


def encode(ops: Operators, x: Value, config: Any, mask: Value | None) -> Value:
    """The layers and the last norm, over x [patches, hidden size]."""
    heads = config.num_attention_heads
    epsilon = config.layer_norm_eps
    for layer in (f"{TOWER}.encoder.layers.{index}" for index in range(config.num_hidden_layers)):
        normed = ops.layer_norm(f"{layer}.layer_norm1", x, epsilon)
        queries, keys, values = (
            ops.linear(f"{layer}.self_attn.{kind}_proj", normed).reshape(x.shape[0], heads, -1) for kind in "qkv"
        )
        mixed = ops.attention(queries * queries.shape[-1] ** -0.5, keys, values, mask)
        x = x + ops.linear(f"{layer}.self_attn.out_proj", mixed)
        wide = ops.linear(f"{layer}.mlp.fc1", ops.layer_norm(f"{layer}.layer_norm2", x, epsilon))
        x = x + ops.linear(f"{layer}.mlp.fc2", ops.activation(config.hidden_act, wide))
    return ops.layer_norm(f"{TOWER}.post_layernorm", x, epsilon)
