"""Exports a draft model as a bundle's two MTP sections: the drafter's step, and its rope and mask.

All that it needs of the main model is read from that model's graphs, so a head can be added without the checkpoint.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d
from numpy.typing import NDArray
from torch import Tensor, nn

from converters.export.lowering import Signatures, lower, lower_together, with_gpu_workarounds
from converters.export.specialization import Specialization, StepSentinels, specialize
from converters.export.stage_graphs import placing_stages
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD_SMOOTHING, run_layers
from converters.modeling.geometry import Geometry
from converters.modeling.rope import ropes_of
from converters.modeling.spec import ModelSpec
from converters.modeling.weights import Weights
from drafters.gemma4_assistant import Gemma4Assistant, mask_window
from drafters.head_file import HeadFile
from drafters.mtp_head import Cache, Head, Place
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import STATIC
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.editing import SignatureEditor, kind_of, read_signatures, text
from litert_executor.graph.kept_matmul import BLOCK, find_kept_matmuls
from litert_executor.graph.writer import write_tflite

_WIDE_STEP_ROWS = 16  # by Qualcomm's compiler, these move 4% more than one row, and 32 would move up to 25% more


class Step(nn.Module):
    """One step of our MTP head, with the named inputs and outputs of a signature.

    With a `vocabulary_size`, it also gives logits over the whole vocabulary for LiteRT-LM, which cannot copy.
    """

    ring = None  # it reads no local cache that keeps only its window
    columns: Tensor | None  # [vocabulary_size]: each token's column among the head's logits

    def __init__(self, head: Head, vocabulary_size: int | None = None) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("columns", head.columns(vocabulary_size).int() if vocabulary_size else None)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        caches = [
            Cache(*(inputs[contract.cache_name(kind, layer)][:, heads] for kind in "kv"))
            for layer, heads in self.head.sizes.reads.places()
        ]
        cache_mask = inputs[contract.MASK][..., :-1]  # the last column is the step's own row, which has no keys
        place = Place(inputs[contract.COS], inputs[contract.SIN], cache_mask)
        guess = self.head(inputs[contract.ACTIVATIONS], place, caches)
        outputs = {
            contract.PROJECTED_ACTIVATIONS: guess.hidden_states,
            contract.DRAFT_LOGITS: torch.cat([guess.logits, guess.copy_logits], dim=-1),
        }
        if self.columns is not None:
            logits = torch.cat([guess.logits[0, 0, :-1], torch.tensor([contract.MASKED])])
            outputs[contract.LOGITS] = nn.functional.embedding(self.columns, logits[:, None]).reshape(1, 1, -1)
        return outputs

    def sample_inputs(self, rows: int, slots: int, local_slots: int) -> dict[str, Tensor]:
        """Inputs for lowering. Only their shapes count."""
        sizes = self.head.sizes
        inputs = {
            contract.ACTIVATIONS: torch.zeros(1, rows, 2 * sizes.hidden_size),
            contract.INPUT_POS: torch.zeros(1, dtype=torch.int32),  # unused, but LiteRT-LM hands it on to the rope
            contract.COS: torch.zeros(1, 1, 1, sizes.head_size),
            contract.SIN: torch.zeros(1, 1, 1, sizes.head_size),
            contract.MASK: torch.zeros(1, 1, 1, slots + 1),
        }
        for layer in sizes.reads.layers:
            inputs[contract.cache_name("k", layer)] = _placeholder(1, sizes.cache_heads, slots, sizes.head_size)
            inputs[contract.cache_name("v", layer)] = _placeholder(1, sizes.cache_heads, sizes.head_size, slots)
        return inputs


class Assistant(nn.Module):
    """One step of a Gemma 4 assistant, with the named inputs and outputs of a signature.

    It gives the draft model its decoder layers, which run on the same code as any main model's.
    """

    def __init__(self, model: Any, spec: ModelSpec, main: Geometry, fingerprint: str, *, for_npu: bool) -> None:
        """`model` is the assistant in transformers, `spec` describes its layers, and `main` the main model's caches."""
        super().__init__()
        self.own_fingerprint = fingerprint
        self.ring = main.ring
        self._spec = spec
        self._for_npu = for_npu
        self._ropes = ropes_of(model.model.rotary_emb, spec)
        window = mask_window(spec.window) if spec.window and spec.is_local else None
        self._geometry = dataclasses.replace(main, window=window, ropes=tuple(len(rope.order) for rope in self._ropes))
        self.draft_model = Gemma4Assistant(model, for_npu=for_npu)
        read = model.state_dict().get
        parts = [*weight_mapping.all_weights(spec, self._ropes, read), weight_mapping.final_norm(spec, read)]
        self.parts = nn.ModuleList(nn.ParameterDict(part).requires_grad_(False) for part in parts)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        *layers, final = (Weights(part, self._spec.epsilon, self._for_npu) for part in self.parts)  # type: ignore[arg-type]

        def decoder(hidden: Tensor) -> Tensor:
            all_hidden, _ = run_layers(self._spec, self._geometry, layers, hidden, inputs)
            return final.norm("norm", all_hidden[-1])

        logits, hidden_states = self.draft_model(inputs[contract.ACTIVATIONS], decoder)
        return {contract.LOGITS: logits, contract.PROJECTED_ACTIVATIONS: hidden_states}

    def sample_inputs(self, rows: int, slots: int, local_slots: int) -> dict[str, Tensor]:
        """Inputs for lowering. Only their shapes count."""
        inputs = {
            contract.ACTIVATIONS: torch.zeros(1, rows, 2 * self._geometry.hidden_size),
            contract.INPUT_POS: torch.zeros(1, dtype=torch.int32),  # unused, but LiteRT-LM hands it on to the rope
            **self._geometry.placing_inputs(1, slots, local_slots),
        }
        for layer in sorted(set(self._geometry.sources(self._spec))):
            for kind in "kv":
                inputs[contract.cache_name(kind, layer)] = _placeholder(
                    *self._geometry.cache_shape(kind, layer, slots, local_slots)
                )
        return inputs

    def aux(self, context: int) -> Signatures:
        """The rope and the mask of a step. They differ from the main model's in head size and window."""
        return placing_stages(self._ropes, self._geometry, Role.DECODE, 1, context)


def export_drafter(drafter: HeadFile | Assistant, graphs: Mapping[str, Path], quantize: str) -> dict[str, Path]:
    """Writes the drafter's sections beside the bundle's other `graphs`, and returns their paths."""
    paths = {section: graphs[contract.MAIN].with_name(f"{section}.tflite") for section in contract.MTP_GRAPHS}
    decode_graphs = _decode_signatures(graphs[contract.MAIN])
    context = max(decode_graphs)
    if isinstance(drafter, Assistant):
        signatures = _step_signatures(sorted(decode_graphs, reverse=True), quantize, contract.LOGITS)
        _write_step(drafter, signatures, quantize, paths[contract.MTP_DRAFTER])
        aux = lower_together(drafter.aux(context), paths[contract.MTP_AUX].with_suffix(".lowered"))
    else:
        for_litert_lm = _step_signatures([context], "none", contract.LOGITS)
        signatures = for_litert_lm + _step_signatures(list(decode_graphs), quantize, contract.DRAFT_LOGITS)
        _write_step(_head_step(drafter, decode_graphs[context]), signatures, quantize, paths[contract.MTP_DRAFTER])
        aux = _head_aux(graphs[contract.AUX])
    write_tflite(aux, paths[contract.MTP_AUX])
    return paths


def _head_step(file: HeadFile, decode: SignatureEditor) -> Step:
    """Our MTP head in the form to export, with the LM head rows of the main model's `decode` signature."""
    head = Head.from_file(file)
    vocabulary_size, rows = _lm_head_rows(decode, head.tokens.numpy())
    head.borrow_rows(torch.from_numpy(rows))
    head.reading.matmul = _exported_matmul
    head.copying.matmul = _exported_matmul
    return Step(head, vocabulary_size)


def _step_signatures(cache_sizes: Sequence[int], quantize: str, logits_port: str) -> list[Specialization]:
    """The drafter's signatures, one for each cache size.

    On an NPU a call costs the time to read the head's weights, so each size also gets one that takes several rows.
    """
    is_reduced = logits_port != contract.LOGITS
    name = functools.partial(contract.drafter_signature, context=max(cache_sizes), reduced=is_reduced)
    outputs = {port: port for port in (logits_port, contract.PROJECTED_ACTIVATIONS)}
    widths = (1, _WIDE_STEP_ROWS) if quantize in STATIC else (1,)
    return [Specialization(name(rows, slots), rows, slots, outputs) for rows in widths for slots in cache_sizes]


def _write_step(step: Step | Assistant, signatures: Sequence[Specialization], quantize: str, path: Path) -> None:
    """Lowers a step once, and writes it in every shape."""
    weight_sizes = {size for tensor in (*step.parameters(), *step.buffers()) for size in tensor.shape}
    used_sizes = weight_sizes | {size + 1 for size in weight_sizes}  # the logits have a column for any other token
    sentinels = StepSentinels.avoiding(used_sizes, step.ring, one_row=quantize not in STATIC)
    template = path.with_suffix(".float")
    lower(step, step.sample_inputs(sentinels.rows, sentinels.slots, sentinels.local_slots), template)
    write_tflite(specialize(_read_drafter(template, quantize), sentinels, signatures), path)


def _placeholder(*shape: int) -> Tensor:
    """A tensor that takes no memory. With its sentinel for the slots, a cache would take tens of gigabytes."""
    return torch.zeros(()).expand(shape)


def _exported_matmul(rows: Tensor, cache: Tensor) -> Tensor:
    """`rows @ cache.mT`. For one row, XNNPACK multiplies and sums in little over half the time of its matmul."""
    if rows.shape[2] == 1:
        return (cache * rows).sum(dim=-1)[:, :, None]
    return bmm_4d(rows, cache)


def _decode_signatures(path: Path) -> dict[int, SignatureEditor]:
    """Reads only the main model's decode signatures. Returns them by cache size."""
    main = read_signatures(np.memmap(path, np.uint8, "r").data, lambda name: name.startswith(Role.DECODE.value))
    by_cache_size = {}
    for signature in main.signatureDefs:
        graph = SignatureEditor(main, signature)
        mask = graph.tensors[graph.ports("inputs")[contract.MASK]]  # [1, 1, 1, slots + 1]
        by_cache_size[int(mask.shape[-1]) - 1] = graph
    return by_cache_size


def _lm_head_rows(decode: SignatureEditor, tokens: NDArray[np.int64]) -> tuple[int, NDArray[np.float32]]:
    """The size of the vocabulary, and the LM head's rows for `tokens`, up to one vector that is added to all rows."""
    main = decode.model
    fully_connected = schema.BuiltinOperator.FULLY_CONNECTED
    linears = [operator for operator in decode.subgraph.operators if kind_of(main, operator) == fully_connected]
    flow = Dataflow(decode)
    for kept in find_kept_matmuls(flow).values():
        if linears[-1].inputs[1] in (kept.digits, kept.offsets):
            integers, block_scales = kept.integers(flow, tokens)
            return flow.size(kept.factors), integers * block_scales.repeat(BLOCK, axis=1)
    weight = decode.tensors[linears[-1].inputs[1]]
    scales = getattr(weight.quantization, "scale", None)
    stored = np.frombuffer(main.buffers[weight.buffer].data, np.float32 if scales is None else np.int8)
    rows = stored.reshape(weight.shape)[tokens].astype(np.float32)
    if scales is not None:
        rows *= scales[tokens, None]
    for entry in main.metadata:
        if text(entry.name) == HEAD_SMOOTHING:
            rows *= np.frombuffer(main.buffers[entry.buffer].data, np.float32)
    return int(weight.shape[0]), rows


def _head_aux(main_aux: Path) -> Any:
    """The rope and mask graphs for our head. They are those of a decode pass, renamed, with only the global outputs."""
    original = flatbuffer_utils.read_model(main_aux)
    signatures = {signature.signatureKey.decode(): signature for signature in original.signatureDefs}
    model = copy.copy(original)
    model.subgraphs = []
    model.signatureDefs = []
    model.metadata = None
    wanted = (contract.COS, contract.SIN, contract.MASK)
    for index, stage in enumerate(contract.MTP_STAGES):
        signature = signatures[contract.stage_signature(stage, Role.DECODE, 1, first_width=0)]
        model.subgraphs.append(original.subgraphs[signature.subgraphIndex])
        signature.signatureKey = stage
        signature.subgraphIndex = index
        model.signatureDefs.append(signature)
        graph = SignatureEditor(model, signature)
        graph.set_ports("outputs", {name: port for name, port in graph.ports("outputs").items() if name in wanted})
    return model


def _read_drafter(path: Path, quantize: str) -> Any:
    """Reads a float .tflite file. Beside any quantized model it becomes int8: int4 would lose too many drafts."""
    if quantize == "none":
        return with_gpu_workarounds(flatbuffer_utils.read_model(path))
    plan = quantizer.Quantizer(str(path), recipe.dynamic_wi8_afp32())
    result = plan.quantize(enable_progress_bar=False, enable_progress_report=False)
    return with_gpu_workarounds(flatbuffer_utils.read_model_from_bytearray(result.quantized_model))
