"""Runs a checkpoint in torch behind the usual `Model`, to try a drafter before any conversion. `load` is public."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import find_checkpoint
from converters.checkpoint.weights import LM_HEAD
from converters.drafter_export import Assistant, Step
from converters.export import stage_graphs
from converters.export.lowering import Module, Signatures
from converters.head_selection import default_head, load_head, reduced_vocabulary
from converters.importing.checkpoint import DraftCheckpoint
from converters.importing.export import job_shapes
from converters.importing.jobs import Jobs
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, joined_taps, run_layers, score
from converters.modeling.weights import Weights
from converters.torch_graph import TorchGraph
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
_LOGGER = logging.getLogger("litert_executor")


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
    given = find_head(options.mtp)
    head = load_head(given, manifest, loaded.geometry, loaded) if given else None
    if options.mtp is None:
        head = default_head(loaded, _LOGGER.warning)

    imported = head.settings() if isinstance(head, DraftCheckpoint) else None
    graphs = _model_graphs(loaded, options, imported["taps"] if imported else [])
    if isinstance(head, DraftCheckpoint):
        graphs |= _imported_graphs(head, options)
    elif head:
        graphs |= _drafter_graphs(head, loaded, options)
    settings = ContextSettings.of(manifest, None, is_fused=False)
    executor = Executor(
        graphs, "cpu", has_head=bool(head), mtp_tokens=reduced_vocabulary(head), imported=imported, settings=settings
    )
    language = Language.of(loaded.text.tokenizer_json(), manifest, loaded.text.stop_tokens())
    return Model(Engine(executor, language, manifest))


def _model_graphs(loaded: Checkpoint, options: ConvertOptions, taps: Sequence[int]) -> dict[str, TorchGraph]:
    """The main model, its rope and masks, and its embedders, by a bundle's sections."""
    shapes = options.shapes()[1:]  # the first is only for LiteRT-LM
    aux = stage_graphs.placing_stages(loaded.ropes, loaded.geometry, Role.DECODE, 1, options.graph_context)
    rope, _ = aux["rope"]
    aux["rope"] = rope, {contract.INPUT_POS: torch.zeros(options.graph_context, dtype=torch.int32)}
    graphs = {contract.MAIN: _main_graph(loaded, options, shapes, taps), contract.AUX: _graph_of(aux)}

    inputs = {shape.rows: {contract.TOKEN_IDS: torch.zeros(1, shape.rows, dtype=torch.int32)} for shape in shapes}
    ports = list(contract.EMBEDDERS) if loaded.geometry.per_layer else [contract.EMBEDDINGS]
    for port in ports:
        embedder = functools.partial(_embed, loaded, port)
        signatures: Signatures = {f"embedder_{rows}": (embedder, sample) for rows, sample in inputs.items()}
        graphs[contract.EMBEDDERS[port]] = _graph_of(signatures)
    return graphs


def _main_graph(
    loaded: Checkpoint, options: ConvertOptions, shapes: Iterable[Shape], taps: Sequence[int]
) -> TorchGraph:
    geometry = loaded.geometry
    forward = _forward(loaded, taps)
    graph = TorchGraph()
    for shape in shapes:
        scored_rows = 1 if shape.role is Role.CHUNK else shape.rows
        with torch.device("meta"):
            inputs = geometry.inputs(shape.rows, shape.slots)
            outputs = {port: torch.zeros(sizes) for port, sizes in geometry.commit_shapes(shape.rows).items()}
            outputs[contract.LOGITS] = torch.zeros(1, scored_rows, geometry.vocabulary)
            outputs[contract.ACTIVATIONS] = torch.zeros(1, scored_rows, geometry.hidden_size)
            if taps:
                outputs[contract.TAPS] = torch.zeros(1, shape.rows, len(taps) * geometry.hidden_size)
        if shape.role is not Role.CHUNK:
            del inputs[contract.LAST_TOKEN_POS]
        graph.add(geometry.signature_name(shape, options), forward, inputs, outputs)
    return graph


def _embed(loaded: Checkpoint, port: str, **inputs: Tensor) -> dict[str, Tensor]:
    """The embedder whose output goes to the main model's input `port`."""
    return {contract.EMBEDDINGS: loaded.embed(port, inputs[contract.TOKEN_IDS][0])}


def _forward(loaded: Checkpoint, taps: Sequence[int]) -> Module:
    """The main model's pass, for any shape."""
    spec = loaded.spec
    lm_head = loaded.weights[LM_HEAD].rows().mul_(spec.logit_factor)
    layers = [Weights(layer, spec.epsilon) for layer in weight_mapping.all_weights(spec, loaded.ropes, loaded.read)]
    final = Weights(weight_mapping.final_norm(spec, loaded.read) | {HEAD: lm_head}, spec.epsilon)

    def forward(**inputs: Tensor) -> dict[str, Tensor]:
        hidden, new_state = run_layers(spec, loaded.geometry, layers, inputs[contract.EMBEDDINGS], inputs)
        scored_rows = inputs.get(contract.LAST_TOKEN_POS, slice(None))
        tapped = {contract.TAPS: joined_taps(final, taps, dict(enumerate(hidden)), len(spec.layers))} if taps else {}
        return new_state | tapped | score(spec, final, hidden[-1][:, scored_rows])

    return forward


def _drafter_graphs(
    drafter: HeadFile | Assistant, loaded: Checkpoint, options: ConvertOptions
) -> dict[str, TorchGraph]:
    """The drafter's step, and an assistant's own rope and mask, by a bundle's sections."""
    graphs = {}
    step: Step | Assistant
    if isinstance(drafter, Assistant):
        step = drafter
        graphs[contract.MTP_AUX] = _graph_of(drafter.aux(options.graph_context))
    else:
        head = Head.from_file(drafter)
        head.borrow_rows(loaded.weights[LM_HEAD].rows(head.tokens) * loaded.spec.logit_factor)
        step = Step(head)
    name = functools.partial(contract.drafter_signature, context=options.graph_context, reduced=isinstance(step, Step))
    steps: Signatures = {name(1, slots): (step, step.sample_inputs(1, slots, slots)) for slots in options.cache_sizes}
    return graphs | {contract.MTP_DRAFTER: _graph_of(steps)}


def _imported_graphs(drafter: DraftCheckpoint, options: ConvertOptions) -> dict[str, TorchGraph]:
    """An imported drafter's signatures, and the embedder of its own tables, by a bundle's sections."""
    jobs = Jobs(drafter)
    tensors = {name: torch.cat(list(chunks)) for name, chunks in jobs.weights()}
    tables = [table for table in (drafter.own_embeddings, drafter.markov_table) if table]

    def run(job: str, /, **inputs: Tensor) -> dict[str, Tensor]:
        return jobs.run(job, tensors, inputs)

    def look_up(**inputs: Tensor) -> dict[str, Tensor]:
        return {contract.EMBEDDINGS: torch.cat([table.rows(inputs[contract.TOKEN_IDS]) for table in tables], dim=-1)}

    signatures: Signatures = {
        name: (functools.partial(run, job), jobs.inputs(job, rows, slots))
        for name, job, rows, slots in job_shapes(jobs, options.cache_sizes)
    }
    embedder: Signatures = {"embedder": (look_up, {contract.TOKEN_IDS: torch.zeros(1, 1, dtype=torch.int32)})}
    return {contract.MTP_DRAFTER: _graph_of(signatures), contract.MTP_AUX: _graph_of(embedder if tables else {})}


def _graph_of(signatures: Signatures) -> TorchGraph:
    """A graph of modules that are cheap enough to run once, just to learn their outputs."""
    graph = TorchGraph()
    for name, (module, inputs) in signatures.items():
        graph.add(name, module, inputs, module(**inputs))
    return graph
