"""A head as a bundle's two MTP sections. All that it needs of the main model is read from that model's graphs."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d
from numpy.typing import NDArray
from torch import Tensor, nn

from converters.export.lowering import lower, lower_together
from converters.export.specialization import Specialization, StepSentinels, specialize
from converters.modeling.decoder import HEAD_SMOOTHING
from converters.quantize.drafters import read_drafter
from drafters.gemma4_assistant import Assistant
from drafters.head_file import HeadFile
from drafters.mtp_head import Cache, Head, Place
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import STATIC
from litert_executor.graph.editing import SignatureEditor, kind_of, read_signatures, text
from litert_executor.graph.writer import write_tflite

# Rows. For our head, QAIRT 2.51 fails to compile 8, gives wrong results for 16, and spills with 6, 7, 12, 15 or 32.
_WIDE_STEP = 4


class Step(nn.Module):
    """One step of the head, with a signature's ports.

    With a `vocabulary_size`, it also gives logits for LiteRT-LM, which knows nothing of copying.
    """

    columns: Tensor | None

    def __init__(self, head: Head, vocabulary_size: int | None = None) -> None:
        super().__init__()
        self.head, columns = head, None
        if vocabulary_size:
            columns = torch.full((vocabulary_size,), len(head.tokens), dtype=torch.int32)
            columns[head.tokens] = torch.arange(len(head.tokens), dtype=torch.int32)
        self.register_buffer("columns", columns)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        caches = [
            Cache(*(inputs[contract.cache_name(kind, layer)][:, heads] for kind in "kv"))
            for layer, heads in self.head.sizes.reads.places()
        ]
        place = Place(inputs[contract.COS], inputs[contract.SIN], inputs[contract.MASK][..., :-1])
        guess = self.head(inputs[contract.ACTIVATIONS], place, caches)
        outputs = {contract.PROJECTED_ACTIVATIONS: guess.hidden_states}
        outputs[contract.DRAFT_LOGITS] = torch.cat([guess.logits, guess.copy_logits], dim=-1)
        if self.columns is None:
            return outputs
        known = torch.cat([guess.logits[0, 0, :-1], torch.tensor([contract.MASKED])])
        return outputs | {contract.LOGITS: nn.functional.embedding(self.columns, known[:, None]).reshape(1, 1, -1)}


def export_drafter(stored: HeadFile, graphs: Mapping[str, Path], quantize: str) -> dict[str, Path]:
    """Writes a head's graphs. `graphs` are the bundle's other sections. The new ones are written beside them."""
    main, decodes = _decode_signatures(graphs[contract.MAIN])
    context = max(decodes)
    head = Head.from_file(stored)
    vocabulary_size, rows = _lm_head(main, decodes[context], head.tokens.numpy())
    head.borrow_rows(torch.from_numpy(rows))
    for block in (head.reading, head.copying):
        block.product = _product

    shapes = [_steps([context], "none", contract.LOGITS)[0], *_steps(list(decodes), quantize, contract.DRAFT_LOGITS)]
    paths, samples = _paths(graphs), functools.partial(sample_inputs, head)
    _write_steps(Step(head, vocabulary_size), samples, shapes, quantize, paths[contract.MTP_DRAFTER])
    write_tflite(_aux(flatbuffer_utils.read_model(graphs[contract.AUX])), paths[contract.MTP_AUX])
    return paths


def export_assistant(assistant: Assistant, graphs: Mapping[str, Path], quantize: str) -> dict[str, Path]:
    sizes, paths = sorted(_decode_signatures(graphs[contract.MAIN])[1], reverse=True), _paths(graphs)
    shapes = _steps(sizes, quantize, contract.LOGITS)
    _write_steps(assistant, assistant.sample_inputs, shapes, quantize, paths[contract.MTP_DRAFTER])
    aux = lower_together(assistant.aux(sizes[0]), paths[contract.MTP_AUX].with_suffix(".lowered"))
    write_tflite(aux, paths[contract.MTP_AUX])
    return paths


def _paths(graphs: Mapping[str, Path]) -> dict[str, Path]:
    return {section: graphs[contract.MAIN].with_name(f"{section}.tflite") for section in contract.MTP_GRAPHS}


def _steps(cache_sizes: Sequence[int], quantize: str, logits: str) -> list[Specialization]:
    """The drafter's signatures.

    On an NPU, a call costs the reading of the head's weights, so there is also one that takes several rows.
    """
    name = functools.partial(contract.drafter_signature, context=max(cache_sizes), reduced=logits != contract.LOGITS)
    outputs = {port: port for port in (logits, contract.PROJECTED_ACTIVATIONS)}
    widths = (1, _WIDE_STEP) if quantize in STATIC else (1,)
    return [Specialization(name(rows, slots), rows, slots, outputs) for rows in widths for slots in cache_sizes]


def _write_steps(
    step: nn.Module,
    samples: Callable[[int, int], dict[str, Tensor]],
    shapes: Sequence[Specialization],
    quantize: str,
    path: Path,
) -> None:
    """Lowers a step and writes its signatures. `samples` gives the inputs for a number of rows and slots."""
    # The logits have one more column than the LM head has rows.
    sizes = {size + more for one in (*step.parameters(), *step.buffers()) for size in one.shape for more in (0, 1)}
    sentinels = StepSentinels.avoiding(sizes, one_row=quantize not in STATIC)
    lower(step, samples(sentinels.rows, sentinels.slots), template := path.with_suffix(".float"))
    write_tflite(specialize(read_drafter(template, quantize), sentinels, shapes), path)


def _product(rows: Tensor, cache: Tensor) -> Tensor:
    """Rows times a cache.

    For one row, XNNPACK multiplies and sums in little over half the time that its matrix product takes.
    """
    return (cache * rows).sum(dim=-1)[:, :, None] if rows.shape[2] == 1 else bmm_4d(rows, cache)


def sample_inputs(head: Head, rows: int, slots: int) -> dict[str, Tensor]:
    """Inputs for lowering. Only their shapes count. The caches are never written, so they take no memory."""
    sizes = head.sizes
    inputs = {
        contract.ACTIVATIONS: torch.zeros(1, rows, 2 * sizes.hidden_size),
        contract.INPUT_POS: torch.zeros(1, dtype=torch.int32),  # unused, but LiteRT-LM hands it on to the rope graph
        contract.COS: torch.zeros(1, 1, 1, sizes.head_size),
        contract.SIN: torch.zeros(1, 1, 1, sizes.head_size),
        contract.MASK: torch.zeros(1, 1, 1, slots + 1),
    }
    for layer in sizes.reads.layers:
        inputs[contract.cache_name("k", layer)] = torch.empty(1, sizes.cache_heads, slots, sizes.head_size)
        inputs[contract.cache_name("v", layer)] = torch.empty(1, sizes.cache_heads, sizes.head_size, slots)
    return inputs


def _decode_signatures(path: Path) -> tuple[Any, dict[int, SignatureEditor]]:
    """The main model with no others, and those by cache size."""
    main = read_signatures(np.memmap(path, np.uint8, "r").data, lambda name: name.startswith(Role.DECODE.value))
    graphs = [SignatureEditor(main, signature) for signature in main.signatureDefs]
    return main, {int(graph.tensors[graph.ports("inputs")[contract.MASK]].shape[-1]) - 1: graph for graph in graphs}


def _lm_head(main: Any, decode: SignatureEditor, tokens: NDArray[np.int64]) -> tuple[int, NDArray[np.float32]]:
    """The size of the vocabulary, and the rows of these tokens. They may all lack the same vector."""
    linears = [one for one in decode.subgraph.operators if kind_of(main, one) == schema.BuiltinOperator.FULLY_CONNECTED]
    weight = decode.tensors[linears[-1].inputs[1]]
    scales = getattr(weight.quantization, "scale", None)
    stored = np.frombuffer(main.buffers[weight.buffer].data, np.float32 if scales is None else np.int8)
    rows = stored.reshape(weight.shape)[tokens] * (np.float32(1) if scales is None else scales[tokens, None])
    for entry in main.metadata:
        if text(entry.name) == HEAD_SMOOTHING:
            rows *= np.frombuffer(main.buffers[entry.buffer].data, np.float32)
    return int(weight.shape[0]), rows


def _aux(aux: Any) -> Any:
    """A step has the rope and the global mask of a decode pass, so these are those graphs under other names."""
    offered = {signature.signatureKey.decode(): signature for signature in aux.signatureDefs}
    model = copy.copy(aux)
    model.subgraphs, model.signatureDefs, model.metadata = [], [], None
    for stage in contract.MTP_STAGES:
        signature = copy.copy(offered[contract.stage_signature(stage, Role.DECODE, 1, first_width=0)])
        model.subgraphs.append(aux.subgraphs[signature.subgraphIndex])
        signature.signatureKey, signature.subgraphIndex = stage, len(model.signatureDefs)
        model.signatureDefs.append(signature)
        graph = SignatureEditor(model, signature)
        taken = (contract.COS, contract.SIN, contract.MASK)
        graph.set_ports("outputs", {name: index for name, index in graph.ports("outputs").items() if name in taken})
    return model
