"""Streams a checkpoint into the main model's graph. Each layer is read, calibrated, checked, quantized and freed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.model import Reference, check_close
from converters.checkpoint.weights import LM_HEAD
from converters.export.main_graph import MainGraph, Quantized
from converters.export.template import Rows
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, CentredHead, capped
from converters.modeling.layer import run_layer
from converters.modeling.spec import LayerSpec
from converters.modeling.weights import Tensors, Weights
from converters.quantize import allocation, recipe, rescaling, rotation
from converters.quantize.calibration import Calibration, InputStats, begin_pass, probe_text, slice_peaks
from converters.quantize.keeping import Keeper
from converters.quantize.sensitivity import Sensitivity
from converters.reports import Reports
from litert_executor.bundle.options import IN_FOUR_BITS, STATIC, ConvertOptions

# A float16 cache holds a layer's keys or values well if they peak in this range. It leaves room for other texts.
_MIN_KV_PEAK = 2.0**-10
_MAX_KV_PEAK = 2.0**13
_CHECKED_POSITIONS = 8  # for the LM head
_Mapping = Callable[[weight_mapping.Reader], dict[str, Tensor]]  # from the checkpoint's weights to a part's


class MainModel(NamedTuple):
    """What the other graphs and the manifest need to know of the main model."""

    fits_float16: bool  # whether its keys and values do
    head: CentredHead | None  # None in a float model, and in one that keeps its LM head's integers
    residual_scale: float  # as in `Weights`


def write_main(
    checkpoint: Checkpoint,
    reference: Reference,
    texts: Sequence[Sequence[int]],
    options: ConvertOptions,
    path: Path,
    reports: Reports,
    keeper: Keeper | None = None,
    taps: Sequence[int] = (),
) -> MainModel:
    """Writes the main model's graph.

    `texts` are to calibrate on; a float model has none. Each layer is compared with `reference` before it is quantized.
    With a `keeper`, the matrices keep the checkpoint's integers. Only an NPU's LM head then needs texts.
    `taps` are those of an imported drafter.
    """
    spec = checkpoint.spec
    for_npu = options.quantize in STATIC
    scale = rescaling.residual_scale(reference.hidden) if for_npu else 1.0
    numerics = Weights({}, spec.epsilon, for_npu, scale)
    graph = MainGraph(spec, checkpoint.geometry, options, path.parent, numerics)

    def quantize_part(mapping: _Mapping, tensors: Tensors, stats: Mapping[str, InputStats]) -> Quantized:
        quantized = recipe.quantize_weights(tensors, stats, options.quantize)
        matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
        return {**quantized, **keeper.matrices(mapping, matrices)} if keeper else quantized

    mapping: _Mapping = functools.partial(weight_mapping.prologue_weights, spec)
    prologue = Weights(mapping(checkpoint.read), spec.epsilon)
    graph.add_prologue(prologue.tensors, quantize_part(mapping, prologue.tensors, {}))
    calibration = Calibration(checkpoint, prologue, texts)
    checked = begin_pass(checkpoint, dataclasses.replace(prologue, for_npu=for_npu), reference.tokens)
    check_close(checked.hidden, reference.hidden[0], "The embeddings differ from transformers'")

    sensitivity = None
    if options.quantize in IN_FOUR_BITS and not keeper:
        reports.step("exporting the decoder", ", measuring its gradients")
        sensitivity = Sensitivity(checkpoint, prologue, probe_text(checkpoint))
    candidates: list[allocation.Candidate] = []
    mappings: list[_Mapping] = []  # of each layer
    kv_peaks: list[float] = []
    for index, layer in enumerate(spec.layers):
        reports.step("exporting the decoder", f", layer {index + 1} of {len(spec.layers)}")
        tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, index, checkpoint.read)
        is_calibrated = texts and not keeper
        stats = recipe.stats_to_collect(spec, index, options.quantize) if is_calibrated else {}
        kv_peaks.append(calibration.advance(layer, tensors, stats))
        prepare = functools.partial(_prepare_layer, layer, stats, options.quantize, scale)
        prepare(tensors)

        checked.hidden = reference.hidden[index] * scale  # from transformers' own input, so errors do not add up
        outputs = checked.advance(functools.partial(run_layer, layer, dataclasses.replace(numerics, tensors=tensors)))
        kv_peaks += slice_peaks(outputs)
        expected = reference.hidden[index + 1] * scale
        check_close(checked.hidden, expected, f"Layer {index}'s results differ from transformers'")

        mappings.append(functools.partial(_prepared_layer, checkpoint, index, prepare))
        quantized = quantize_part(mappings[index], tensors, stats)
        for input_stats in stats.values():
            input_stats.covariances = []  # only the channels' sizes are needed again
        if sensitivity:
            divergences = sensitivity.divergences(index, tensors, recipe.int4_matrices(quantized), scale)
            candidates += allocation.layer_candidates(index, tensors, divergences)
        graph.add_layer(layer, tensors, quantized)
        del tensors, quantized  # before the next layer's are read

    for index, names in allocation.choose_int8(candidates).items():
        tensors = mappings[index](checkpoint.read)
        for name in names:
            graph.replace_weight(index, name, recipe.to_int8(tensors[name]))
    head = _add_head(graph, checkpoint, reference, calibration.hidden, options.quantize, keeper)
    if taps:
        graph.add_taps(taps)
    graph.write(path)
    return MainModel(all(peak == 0 or _MIN_KV_PEAK <= peak <= _MAX_KV_PEAK for peak in kv_peaks), head, scale)


def _prepare_layer(
    layer: LayerSpec, stats: Mapping[str, InputStats], quantize: str, residual_scale: float, tensors: dict[str, Tensor]
) -> None:
    """Changes a layer's weights in place, into a form that gives the same results and suits the quantization."""
    rescaling.smooth_layer(tensors, stats, quantize)
    for input_stats in stats.values():
        input_stats.damp()
    if stats and quantize == "a16w4":
        rotation.rotate_layer(tensors, stats)
    if stats and quantize in IN_FOUR_BITS:
        recipe.split_values(layer, tensors)
    if residual_scale != 1:
        rescaling.scale_residual(layer, tensors, residual_scale)
    if quantize in STATIC:
        rescaling.detach_biases(layer, tensors)


def _prepared_layer(
    checkpoint: Checkpoint, index: int, prepare: Callable[[dict[str, Tensor]], None], read: weight_mapping.Reader
) -> dict[str, Tensor]:
    """Reads a layer's weights again, and prepares them as they were before."""
    tensors = weight_mapping.layer_weights(checkpoint.spec, checkpoint.ropes, index, read)
    prepare(tensors)
    return tensors


def _add_head(
    graph: MainGraph,
    checkpoint: Checkpoint,
    reference: Reference,
    hidden: Sequence[Tensor],
    quantize: str,
    keeper: Keeper | None,
) -> CentredHead | None:
    """Checks, quantizes and adds the LM head. `hidden` has the last layer's output for each calibration text."""
    spec = checkpoint.spec
    final = Weights(weight_mapping.final_norm(spec, checkpoint.read), spec.epsilon)

    def read_chunks() -> Iterator[Tensor]:
        return (chunk.mul_(spec.logit_factor) for chunk in checkpoint.weights[LM_HEAD].chunks())

    states = final.norm("norm", reference.hidden[-1][0, -_CHECKED_POSITIONS:])
    logits = capped(spec, checkpoint.weights[LM_HEAD].project(states) * spec.logit_factor)
    check_close(logits, reference.logits[-_CHECKED_POSITIONS:], "The logits differ from transformers'")

    if (keeper and keeper.keeps_tables) or quantize == "none":  # centring would change the columns
        rows = keeper.table(LM_HEAD, spec.logit_factor) if keeper else map(Rows, read_chunks())
        graph.add_head(recipe.quantize_weights(final.tensors, {}, quantize) | {HEAD: rows})
        return None
    calibration_states = [final.norm("norm", rows) for rows in hidden]
    head = rescaling.centred_head(read_chunks, calibration_states, quantize)
    quantized = recipe.quantize_weights({**final.tensors, **head.vectors}, {}, quantize)
    graph.add_head(quantized | {HEAD: recipe.quantize_head(head, calibration_states, quantize)})
    return head
