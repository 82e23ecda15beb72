"""Streams a checkpoint into the main model's graph. Each layer is read, checked, calibrated, quantized and let go."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.reference import Reference, begin_pass, check_near
from converters.checkpoint.weights import LM_HEAD
from converters.export.main_graph import MainGraph
from converters.export.store import Rows
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, capped
from converters.modeling.layer import BIAS, DOWN_OFFSET, Weights, run_layer
from converters.quantize import float16, recipe
from converters.quantize.calibration import Calibration
from converters.quantize.rounding import in_int8
from converters.quantize.smoothing import centred_head, smooth_layer
from litert_executor.bundle.options import STATIC, ConvertOptions

# The peaks of a layer's keys or values that a float16 cache holds well. Other texts may peak several times higher.
_LEAST_PEAK, _MOST_PEAK = 2.0**-10, 2.0**13


def write_main(
    checkpoint: Checkpoint,
    reference: Reference,
    texts: Sequence[Sequence[int]],
    options: ConvertOptions,
    path: Path,
    on_layer: Callable[[int], None],
) -> bool:
    """Writes the main model's graph, and returns whether its keys and values fit a float16 cache.

    `texts` are to calibrate on. Without any, weights are rounded as they are.
    """
    spec, quantize = checkpoint.spec, options.quantize
    for_npu = quantize in STATIC
    scale = float16.stream_scale(reference.hidden) if for_npu else 1.0
    weights = functools.partial(Weights, epsilon=spec.epsilon, for_npu=for_npu, stream_scale=scale)
    graph = MainGraph(spec, checkpoint.geometry, path.parent, weights)
    opening = Weights(weight_mapping.opening_weights(spec, checkpoint.read), spec.epsilon)
    graph.add_opening(opening.tensors, recipe.plainly(opening.tensors, quantize))
    calibration = Calibration(checkpoint, opening, texts)
    checked = begin_pass(checkpoint, dataclasses.replace(opening, for_npu=for_npu), reference.tokens)
    check_near(checked.hidden, reference.hidden[0], "The embeddings differ from transformers'")

    peaks: list[float] = []
    for index, layer in enumerate(spec.layers):
        on_layer(index)
        tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, index, checkpoint.read)
        if texts:
            inputs = recipe.inputs_to_watch(spec, index, quantize)
            peaks.append(calibration.advance(layer, tensors, inputs))
        if texts and not for_npu:  # activations of 16 bits need none, and it costs the weights some precision
            smooth_layer(tensors, inputs)
        if scale != 1:
            float16.shrink_stream(layer, tensors, scale)
        if for_npu and "down" + BIAS in tensors:
            tensors[DOWN_OFFSET] = tensors.pop("down" + BIAS)
        checked.hidden, expected = (states * scale for states in reference.hidden[index : index + 2])
        slices = checked.advance(functools.partial(run_layer, layer, weights(tensors)))
        peaks += [float(part.abs().max()) for part in slices.values()]
        check_near(checked.hidden, expected, f"Layer {index}'s results differ from transformers'")
        parts = recipe.quantized_layer(tensors, inputs, quantize) if texts else recipe.plainly(tensors, quantize)
        graph.add_layer(layer, tensors, parts)
        del tensors, parts  # before the next layer's are read

    _add_head(graph, checkpoint, reference, calibration.hidden, quantize)
    graph.write(options, path)
    return all(peak == 0 or _LEAST_PEAK <= peak <= _MOST_PEAK for peak in peaks)


def _add_head(
    graph: MainGraph, checkpoint: Checkpoint, reference: Reference, hidden: Sequence[Tensor], quantize: str
) -> None:
    """Quantizes and adds the LM head. `hidden` has the last layer's results on the texts to calibrate on."""
    spec = checkpoint.spec
    final = Weights(weight_mapping.final_norm(spec, checkpoint.read), spec.epsilon)

    def chunks() -> Iterator[Tensor]:
        return (chunk.mul_(spec.logit_factor) for chunk in checkpoint.weights[LM_HEAD].chunks())

    states = final.norm("norm", reference.hidden[-1][0, -8:])
    logits = capped(spec, torch.cat([states @ chunk.T for chunk in chunks()], dim=1))
    check_near(logits, reference.logits[-8:], "The logits differ from transformers'")
    rows, vectors = centred_head(chunks, [final.norm("norm", one) for one in hidden]) if hidden else (chunks(), {})
    parts = recipe.plainly({**final.tensors, **vectors}, quantize)
    graph.add_head(parts | {HEAD: map(Rows if quantize == "none" else in_int8, rows)})
