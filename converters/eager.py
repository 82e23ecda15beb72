"""Runs a checkpoint in torch behind the usual `Model`, to try a drafter before any conversion. `load` is public."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from converters import drafter_export
from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import find_checkpoint
from converters.checkpoint.weights import EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING, Weight
from converters.export import stage_graphs
from converters.export.lowering import Signatures
from converters.head_selection import load_head
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, run_layers, score
from converters.modeling.layer import Weights
from converters.torch_graph import Module, TorchGraph
from drafters.head_file import HeadFile, find_head
from drafters.mtp_head import Head
from litert_executor import checks
from litert_executor.api.conversion import checkpoint_source
from litert_executor.api.model import Model
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import ConvertOptions
from litert_executor.engine.engine import Engine
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.executor import Executor
from litert_executor.text.language import Language

__all__ = ["load"]


def load(
    checkpoint: str | os.PathLike[str],
    *,
    context: int | None = None,
    widths: Iterable[int] = (),
    prefill_lengths: Iterable[int] = (),
    cache_sizes: Iterable[int] = (),
    mtp: str | os.PathLike[str] | None = None,
) -> Model:
    """Runs a checkpoint folder or a hub name in float32. The options are those of `litert-executor convert`."""
    head_path = mtp if mtp is None else str(checks.path("mtp", mtp))
    options = ConvertOptions("none", context, widths, prefill_lengths, cache_sizes, head_path)  # type: ignore[arg-type]
    source = checkpoint_source(checkpoint)
    found = find_checkpoint(source, lambda: print(f"Fetching {source}.", file=sys.stderr))
    loaded = Checkpoint.open(found, options.graph_context)
    manifest = loaded.manifest(Path(source).name, options)
    head = load_head(find_head(options.mtp), manifest, loaded.geometry, shipped=options.mtp is None)

    graphs = _model_graphs(loaded, options)
    mtp_tokens = None
    if isinstance(head, HeadFile):
        graphs[contract.MTP_DRAFTER] = _head_graph(head, loaded, options)
        mtp_tokens = head.weights["tokens"].tolist()
    elif head:  # an assistant
        steps: Signatures = {
            _drafter_name(slots, options, reduced=False): (head, head.sample_inputs(1, slots))
            for slots in options.cache_sizes
        }
        graphs[contract.MTP_DRAFTER] = _graph_of(steps)
        graphs[contract.MTP_AUX] = _graph_of(head.aux(options.graph_context))
    settings = ContextSettings.of(manifest, None, is_fused=False)
    executor = Executor(graphs, "cpu", has_head=head is not None, mtp_tokens=mtp_tokens, settings=settings)
    language = Language.of(loaded.text.tokenizer_json().encode(), manifest, loaded.text.stop_tokens())
    return Model(Engine(executor, language, manifest))


def _model_graphs(loaded: Checkpoint, options: ConvertOptions) -> dict[str, TorchGraph]:
    """The main model, its rope and masks, and its embedders, by a bundle's sections."""
    spec = loaded.spec
    geometry = loaded.geometry
    shapes = options.shapes()[1:]  # the first is only for LiteRT-LM
    aux = stage_graphs.placing_stages(loaded.ropes, geometry.window, Role.DECODE, 1, options.graph_context)
    rope, _ = aux["rope"]
    aux["rope"] = rope, {contract.INPUT_POS: torch.zeros(options.graph_context, dtype=torch.int32)}
    graphs = {contract.MAIN: _main_graph(loaded, options, shapes), contract.AUX: _graph_of(aux)}

    embedders = {contract.EMBEDDER: _Embedder(loaded.weights[EMBEDDING], spec.embedding_factor, (-1,))}
    if geometry.per_layer:
        table = loaded.weights[PER_LAYER_EMBEDDING]
        embedders[contract.PER_LAYER_EMBEDDER] = _Embedder(table, spec.per_layer_size**0.5, geometry.per_layer)
    inputs = {shape.rows: {contract.TOKEN_IDS: torch.zeros(1, shape.rows, dtype=torch.int32)} for shape in shapes}
    for section, embedder in embedders.items():
        graphs[section] = _graph_of({f"embedder_{rows}": (embedder, sample) for rows, sample in inputs.items()})
    return graphs


def _main_graph(loaded: Checkpoint, options: ConvertOptions, shapes: Iterable[Shape]) -> TorchGraph:
    geometry = loaded.geometry
    forward = _forward(loaded)
    graph = TorchGraph()
    for shape in shapes:
        scored_rows = 1 if shape.role is Role.CHUNK else shape.rows
        with torch.device("meta"):
            inputs = geometry.inputs(shape.rows, shape.slots)
            outputs = {
                contract.slice_name(kind, layer): geometry.caches[layer].zeros(kind, shape.rows)
                for kind, layer in geometry.cache_parts()
            }
            outputs[contract.LOGITS] = torch.zeros(1, scored_rows, geometry.vocabulary)
            outputs[contract.ACTIVATIONS] = torch.zeros(1, scored_rows, geometry.hidden_size)
        if shape.role is not Role.CHUNK:
            del inputs[contract.LAST_TOKEN_POS]
        name = contract.main_signature(shape, context=options.graph_context, first_width=options.widths[0])
        graph.add(name, forward, inputs, outputs)
    return graph


class _Embedder(nn.Module):
    def __init__(self, table: Weight, factor: float, shape: tuple[int, ...]) -> None:
        """`shape` is that of one token's embedding."""
        super().__init__()
        self.table = table
        self.factor = factor
        self.shape = shape

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        tokens = inputs[contract.TOKEN_IDS][0]
        return {contract.EMBEDDINGS: (self.table.rows(tokens) * self.factor).reshape(1, len(tokens), *self.shape)}


def _forward(loaded: Checkpoint) -> Module:
    """The main model's pass, for any shape."""
    spec = loaded.spec
    lm_head = loaded.weights[LM_HEAD].rows().mul_(spec.logit_factor)
    layers = [Weights(layer, spec.epsilon) for layer in weight_mapping.all_weights(spec, loaded.ropes, loaded.read)]
    final = Weights(weight_mapping.final_norm(spec, loaded.read) | {HEAD: lm_head}, spec.epsilon)

    def forward(**inputs: Tensor) -> dict[str, Tensor]:
        hidden, new_kv = run_layers(spec, loaded.geometry, layers, inputs[contract.EMBEDDINGS], inputs)
        scored_rows = inputs.get(contract.LAST_TOKEN_POS, slice(None))
        return new_kv | score(spec, final, hidden[:, scored_rows])

    return forward


def _head_graph(head_file: HeadFile, loaded: Checkpoint, options: ConvertOptions) -> TorchGraph:
    head = Head.from_file(head_file)
    head.borrow_rows(loaded.weights[LM_HEAD].rows(head.tokens) * loaded.spec.logit_factor)
    step = drafter_export.Step(head)
    steps: Signatures = {
        _drafter_name(slots, options, reduced=True): (step, drafter_export.sample_inputs(head, 1, slots))
        for slots in options.cache_sizes
    }
    return _graph_of(steps)


def _drafter_name(slots: int, options: ConvertOptions, *, reduced: bool) -> str:
    return contract.drafter_signature(1, slots, context=options.graph_context, reduced=reduced)


def _graph_of(signatures: Signatures) -> TorchGraph:
    """A graph of modules that are cheap enough to run once, just to learn their outputs."""
    graph = TorchGraph()
    for name, (module, inputs) in signatures.items():
        graph.add(name, module, inputs, module(**inputs))
    return graph
