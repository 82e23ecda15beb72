"""Finds the activation scales of a16w8 and a16w4: the graphs answer prompts, and we observe each tensor's range."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

from converters.quantize import static
from converters.reports import Reports
from litert_executor.backends.chips import FLOAT16_MAX
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree
from litert_executor.graph.editing import SignatureEditor, kind_of, text
from litert_executor.graph.writer import rewrite_tflite, write_tflite
from litert_executor.store import storage
from litert_executor.text.language import Language
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

_HEADROOM = 2.0  # one bit, for text whose activations go beyond those of the prompts
_MAX_PROMPT_TOKENS = 1024
_ANSWER_PASSES = 16
_MAX_CHAIN = 4
_PEAKS = "peaks"  # the output that an observed signature gains
_OPERATOR = schema.BuiltinOperator
# No result of these is larger than its inputs, so it cannot be the first to overflow.
_DATA_MOVEMENT = {_OPERATOR.RESHAPE, _OPERATOR.TRANSPOSE, _OPERATOR.SLICE, _OPERATOR.CONCATENATION, _OPERATOR.ABS}


def quantize_statically(
    graphs: Mapping[str, Path],
    sections: Collection[str],
    manifest: Manifest,
    language: Language,
    prompts: Sequence[str],
    reports: Reports,
    *,
    allow_inaccurate: bool,
) -> Manifest:
    """Calibrates and rewrites the graphs of `sections`: the main model, the drafter, or both.

    A main model that is not among them is static already, and the drafter gets the scales of its cache.
    """
    has_new_main = contract.MAIN in sections
    cache_scales = {} if has_new_main else static.read_cache_scales(flatbuffer_utils.read_model(graphs[contract.MAIN]))
    observed = _observe(graphs, sections, cache_scales, manifest, language, prompts)
    for section, probes in observed.items():
        _check_float16_range(section, probes, reports, allow_inaccurate=allow_inaccurate)
    scales = {section: _scales(probes) for section, probes in observed.items()}

    if has_new_main:
        # int8 has no bit to spare for headroom, so it clips what is beyond the peak.
        factor = static.INT16_MAX / _HEADROOM / static.INT8_MAX if manifest.int8_cache else 1
        cache_scales = {key: factor * scale for key, scale in scales[contract.MAIN].items() if contract.is_cache(key)}
        with rewrite_tflite(graphs[contract.AUX]) as aux:
            static.retype_cache_updates(aux, cache_scales, int8_cache=manifest.int8_cache)
        digest = storage.short_hash(repr(sorted(cache_scales.items())))
        manifest = dataclasses.replace(manifest, cache_scales=digest, ties_scales=True)
    for section in sections:
        has_own_cache = section == contract.MTP_DRAFTER and manifest.imported_drafter
        own_scales = scales[section] | ({} if has_own_cache else cache_scales)
        with rewrite_tflite(graphs[section]) as model:
            static.make_static(model, own_scales, matmuls=True, int8_cache=manifest.int8_cache and not has_own_cache)
    return manifest


class _Probes(NamedTuple):
    """The tensors that one signature measures."""

    descriptions: list[str]  # of each tensor, for error messages
    peaks: NDArray[np.float32]  # each tensor's largest magnitude so far
    keys: list[tuple[str, int]]  # of the tensors that need a scale, each with its position in `peaks`


class _ObservedGraph(Graph):
    """A graph that records, while it runs, how large each of its float tensors gets."""

    def __init__(self, device: Device, path: Path, cache_scales: static.Scales, *, int8_cache: bool) -> None:
        model = flatbuffer_utils.read_model(path)
        if cache_scales:  # the drafter must read the cache of a main model that is static already
            static.make_static(model, cache_scales, matmuls=False, int8_cache=int8_cache)
        self.probes = {
            text(signature.signatureKey): _add_probes(SignatureEditor(model, signature))
            for signature in model.signatureDefs
        }
        write_tflite(model, path.with_suffix(".probed"))
        super().__init__(device, path.with_suffix(".probed"), str(path.with_suffix(".packed")))

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        signature = super().bind(name, groups)
        peaks = self.probes[name].peaks

        def run() -> None:
            signature.run()
            if not all(np.isfinite(buffer.fetch()).all() for buffer in signature.outputs.values()):
                raise Error(f"A tensor of {name} is not finite on the calibration prompts. Check the checkpoint.")
            np.maximum(peaks, signature.outputs[_PEAKS].fetch(), out=peaks)

        return dataclasses.replace(signature, _run=run)


def _observe(
    graphs: Mapping[str, Path],
    sections: Collection[str],
    cache_scales: static.Scales,
    manifest: Manifest,
    language: Language,
    prompts: Sequence[str],
) -> dict[str, list[_Probes]]:
    """Answers each prompt, and then all as one long text. Returns what each section's signatures measured."""
    device = Device.create(create_environment(), "cpu", None)
    observed = {
        name: _ObservedGraph(device, graphs[name], cache_scales, int8_cache=manifest.int8_cache) for name in sections
    }
    # The .packed files keep XNNPACK's copies of the weights out of memory.
    others = {
        name: Graph(device, path, str(path.with_suffix(".packed")))
        for name, path in graphs.items()
        if name not in sections
    }
    has_head = contract.MTP_DRAFTER in graphs
    with Executor(
        others | observed, "cpu", has_head=has_head, mtp_tokens=manifest.mtp_tokens, imported=manifest.imported_drafter
    ) as executor:
        for prompt in [*prompts, "\n\n".join(prompts)]:
            start = prompt[: 8 * _MAX_PROMPT_TOKENS]
            tokens = encode_prompt(
                start, language.tokenizer, language.template, PromptOptions(), context=_MAX_PROMPT_TOKENS
            )
            _answer(executor, tokens[: min(_MAX_PROMPT_TOKENS, executor.context // 2)])
    for path in graphs.values():
        path.with_suffix(".packed").unlink(missing_ok=True)
        path.with_suffix(".probed").unlink(missing_ok=True)
    return {name: list(graph.probes.values()) for name, graph in observed.items()}


def _answer(executor: Executor, prompt: Sequence[int]) -> None:
    """Answers a prompt greedily. Each pass verifies a chain of drafts, since the graphs must take wrong ones too."""
    executor.truncate(0)
    token = int(executor.prefill(prompt).argmax())
    for _ in range(min(_ANSWER_PASSES, executor.context - len(prompt))):
        length = min(executor.widths[1], executor.context - len(executor.tokens), _MAX_CHAIN)
        chain = [token]
        guess = None
        while executor.has_drafter and len(chain) < length:
            guess = executor.draft(chain[-1], guess)
            chain.append(int(guess.tokens[guess.probabilities.argmax()]) % executor.vocabulary_size)
        token = int(executor.verify(DraftTree.chain(chain)).logits[0].argmax())
        executor.commit([0])


def _add_probes(graph: SignatureEditor) -> _Probes:
    """Gives a signature one more output, with the largest magnitude in each tensor that it computes or quantizes."""
    keys = list(static.tensors_to_scale(graph))
    needs_scale = {index for _, index in keys}
    flat_shape = graph.constant(np.array([-1], np.int32))
    axis = graph.constant(np.array([0], np.int32))
    descriptions: dict[int, str] = {}  # by tensor
    peaks: list[int] = []

    def probe(index: int, description: str) -> None:
        shape = graph.tensors[index].shape
        magnitudes = graph.run(_OPERATOR.ABS, [index], graph.tensor(shape))
        flat = graph.run(_OPERATOR.RESHAPE, [magnitudes, flat_shape], graph.tensor([int(np.prod(shape))]))
        peaks.append(graph.run(_OPERATOR.REDUCE_MAX, [flat, axis], graph.tensor([1]), schema.ReducerOptionsT(True)))
        descriptions[index] = description

    operators = graph.subgraph.operators
    graph.subgraph.operators = []
    for name, index in graph.ports("inputs").items():
        if index in needs_scale:
            probe(index, f"the input {name}")

    layer = -1
    in_attention = False  # a layer may have several softmaxes, but no linear layer comes between them
    for operator in operators:  # a probe follows its tensor at once, so that the tensor's memory can be reused
        graph.subgraph.operators.append(operator)
        kind = kind_of(graph.model, operator)
        if kind == _OPERATOR.SOFTMAX and not in_attention:
            layer += 1
        in_attention = kind == _OPERATOR.SOFTMAX or (in_attention and kind != _OPERATOR.FULLY_CONNECTED)
        output = operator.outputs[0]
        may_overflow = kind not in _DATA_MOVEMENT and graph.tensors[output].type == schema.TensorType.FLOAT32
        if may_overflow or output in needs_scale:
            where = "before the first softmax" if layer < 0 else f"after the softmax of layer {layer}"
            probe(
                output, f"the result of a {flatbuffer_utils.opcode_to_name(graph.model, operator.opcodeIndex)} {where}"
            )

    joined = graph.run(_OPERATOR.CONCATENATION, peaks, graph.tensor([len(peaks)]), schema.ConcatenationOptionsT())
    graph.add_port("outputs", _PEAKS, joined)
    positions = {index: position for position, index in enumerate(descriptions)}
    keys = [(key, positions[index]) for key, index in keys]
    return _Probes(list(descriptions.values()), np.zeros(len(descriptions), np.float32), keys)


def _scales(signatures: Iterable[_Probes]) -> dict[str, float]:
    """Returns the int16 scale for each key, from its largest magnitude in any signature."""
    peaks: dict[str, float] = {}
    for probes in signatures:
        for key, position in probes.keys:
            peaks[key] = max(peaks.get(key, 1e-6), float(probes.peaks[position]))
    # A probability needs no headroom, and a long text has many small ones.
    ranges = {key: _HEADROOM * peak for key, peak in peaks.items()} | {static.PROBABILITIES: 1.0}
    return {key: largest / static.INT16_MAX for key, largest in ranges.items()}


def _check_float16_range(
    section: str, signatures: Iterable[_Probes], reports: Reports, *, allow_inaccurate: bool
) -> None:
    """Reports the first tensor that does not fit in float16. In the main model that is an error, unless allowed."""
    probes = next((probes for probes in signatures if probes.peaks.max() > FLOAT16_MAX), None)
    if probes is None:
        return
    overflows = np.flatnonzero(probes.peaks > FLOAT16_MAX)
    finding = (
        f"In {'the main model' if section == contract.MAIN else 'the MTP drafter'}, {len(overflows)} float tensors "
        f"leave the range of float16, ±{FLOAT16_MAX:,.0f}. The first is {probes.descriptions[overflows[0]]}, which "
        f"reaches {probes.peaks[overflows[0]]:,.0f}."
    )
    if section != contract.MAIN:
        reports.send(warning=f"{finding} On an NPU its drafts will be rejected, which costs only speed.")
    elif allow_inaccurate:
        reports.send(warning=f"{finding} Expect wrong text on an NPU, and run `check` there.")
    else:
        raise Error(
            f"{finding} An NPU would give wrong text, so no bundle was written. Use --quantize int8 on the CPU or "
            "the GPU, or convert with --allow-inaccurate (allow_inaccurate=True) to have it anyway."
        )
