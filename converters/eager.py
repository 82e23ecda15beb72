"""The same `Model` over the static torch decoder, for trying a drafter before any conversion. `load` is public."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converters import main_graph, stage_graphs
from converters.checkpoint import Checkpoint
from converters.decoder import StaticDecoder
from converters.mtp import export as mtp_export
from converters.mtp.head import Head
from converters.mtp.head_file import HeadFile, chosen_head
from converters.source import find_checkpoint
from converters.torch_graph import Module, TorchGraph
from litert_executor import checks
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import ConvertOptions
from litert_executor.decoding.runner import Runner
from litert_executor.executor.executor import Executor
from litert_executor.loading import checkpoint_source
from litert_executor.model import Model
from litert_executor.text.language import Language

__all__ = ["load"]


def load(
    checkpoint: str | os.PathLike[str],
    *,
    context: int = ConvertOptions.context,
    widths: Iterable[int] = (),
    prefill_lengths: Iterable[int] = (),
    cache_sizes: Iterable[int] = (),
    mtp: str | os.PathLike[str] | None = None,
) -> Model:
    """Runs a checkpoint folder or a hub name in float32. The options are those of `litert-executor convert`."""
    head_path = mtp if mtp is None else str(checks.path("mtp", mtp))
    options = ConvertOptions("none", context, widths, prefill_lengths, cache_sizes, head_path)  # type: ignore[arg-type]
    source = checkpoint_source(checkpoint)
    loaded = Checkpoint.load(find_checkpoint(source, lambda: print(f"Fetching {source}.", file=sys.stderr)))
    manifest = loaded.manifest(Path(source).name, options.quantize)
    head = chosen_head(options.mtp, manifest.source, manifest.fingerprint)

    graphs = _graphs(loaded.model, options)
    if head:
        graphs[contract.MTP_DRAFTER] = _drafter(head, loaded.model, options)
    executor = Executor(graphs, head.weights["tokens"].tolist() if head else None, "cpu")
    language = Language.of(loaded.tokenizer_json().encode(), manifest, loaded.stop_tokens())
    return Model(Runner(executor, language, manifest))


def _graphs(model: Any, options: ConvertOptions) -> dict[str, TorchGraph]:
    config, decoder = model.config, StaticDecoder(model)
    main, embedder, aux = TorchGraph(), TorchGraph(), TorchGraph()
    for shape in options.shapes(config.head_dim)[1:]:  # the first is for stock
        scored = 1 if shape.role is Role.CHUNK else shape.rows
        with torch.device("meta"):
            inputs = main_graph.sample_inputs(config, shape.rows, shape.slots)
            outputs = {
                contract.slice_name(kind, layer): main_graph.empty_cache(config, kind, shape.rows)
                for kind, layer in main_graph.cache_parts(config)
            }
            outputs[contract.LOGITS] = torch.zeros(1, scored, config.vocab_size)
            outputs[contract.ACTIVATIONS] = torch.zeros(1, scored, config.hidden_size)
        if shape.role is not Role.CHUNK:
            del inputs[contract.LAST_TOKEN_POS]
        name = contract.main_signature(shape, context=options.context, first_width=options.widths[0])
        main.add(name, _main_pass(decoder), inputs, outputs)
        token_ids = {contract.TOKEN_IDS: torch.zeros(1, shape.rows, dtype=torch.int32)}
        _add_small(embedder, f"embedder_{shape.rows}", stage_graphs.Embedder(model), token_ids)
    positions = {contract.INPUT_POS: torch.zeros(options.context, dtype=torch.int32)}
    _add_small(aux, "rope", stage_graphs.Rope(model), positions)
    return {contract.MAIN: main, contract.EMBEDDER: embedder, contract.AUX: aux}


def _main_pass(decoder: StaticDecoder) -> Module:
    def run(**inputs: Tensor) -> dict[str, Tensor]:
        hidden, slices = decoder(inputs)
        return slices | decoder.score(hidden[:, inputs.get(contract.LAST_TOKEN_POS, slice(None))])

    return run


def _drafter(stored: HeadFile, model: Any, options: ConvertOptions) -> TorchGraph:
    head, graph = Head.from_file(stored), TorchGraph()
    head.borrow_rows(model.lm_head.weight[head.tokens])
    for slots in options.cache_sizes:
        name = contract.drafter_signature(slots, context=options.context)
        _add_small(graph, name, mtp_export.Step(head), mtp_export.sample_inputs(head, slots))
    return graph


def _add_small(graph: TorchGraph, name: str, module: Module, inputs: dict[str, Tensor]) -> None:
    """For a module that is cheap enough to run, just to learn its outputs."""
    graph.add(name, module, inputs, module(**inputs))
