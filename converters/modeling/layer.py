"""One layer of the static decoder, for T new rows: its mixer, and then its MLP."""

from torch import Tensor, nn

from converters.modeling import attention, convolution, delta_net
from converters.modeling.spec import AttentionSpec, ConvolutionSpec, DeltaNetSpec, LayerSpec
from converters.modeling.weights import Tensors, Weights


def run_layer(spec: LayerSpec, weights: Weights, inputs: Tensors) -> dict[str, Tensor]:
    """Returns the next `hidden`, and what the mixer gives a commit.

    Beside the mixer's own, the inputs are `hidden` [1, T, hidden_size] and, if the layer has its own embedding of each
    token, `embedding` [1, T, per_layer_size].
    """
    return run_layer_from_mixer(spec, weights, inputs, weights.norm("attention_norm", inputs["hidden"]))


def run_layer_from_mixer(spec: LayerSpec, weights: Weights, inputs: Tensors, mixer_input: Tensor) -> dict[str, Tensor]:
    """As `run_layer`, for a drafter, which makes the mixer's input in its own way."""
    hidden = inputs["hidden"]
    update, new_state = _mix(spec, weights, weights.rotated("qkv", mixer_input), inputs)
    hidden = hidden + (weights.norm("after_attention", update) if spec.has_post_norms else update)

    normed = weights.rotated("gate", weights.norm("mlp_norm", hidden))
    gated = _activate(spec, weights.linear("gate", normed)) * weights.linear("up", normed)
    update = weights.row_scaled_linear("down", gated)
    hidden = hidden + (weights.norm("after_mlp", update) if spec.has_post_norms else update)

    if spec.per_layer_size:
        gated = _activate(spec, weights.linear("embedding_gate", hidden)) * inputs["embedding"]
        hidden = hidden + weights.norm("after_embedding", weights.linear("embedding_output", gated))
    if spec.has_output_scale:
        hidden = hidden * weights.tensors["factor"]
    return new_state | {"hidden": hidden}


def _mix(spec: LayerSpec, weights: Weights, hidden: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    match spec:
        case AttentionSpec():
            return attention.mix(spec, weights, hidden, inputs)
        case ConvolutionSpec():
            return convolution.mix(weights, hidden, inputs)
        case DeltaNetSpec():
            return delta_net.mix(spec, weights, hidden, inputs)
    raise NotImplementedError(spec)


def _activate(spec: LayerSpec, rows: Tensor) -> Tensor:
    return nn.functional.silu(rows) if spec.activation == "silu" else nn.functional.gelu(rows, approximate="tanh")
