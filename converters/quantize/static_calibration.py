"""Finds the scales of a16w8, by having the int8 graphs answer prompts and watching how large each tensor gets."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from converters.quantize.range_observer import WatchedGraph
from converters.quantize.static import cache_scales, make_static, retype_cache_updates
from converters.reports import Reports
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree
from litert_executor.graph.writer import rewrite_tflite
from litert_executor.store import storage
from litert_executor.text.language import Language
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

_HEADROOM = 2.0  # one bit, for text that goes beyond the prompts
_ANSWER_PASSES = 16
_LONGEST = 1024  # tokens of a prompt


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
    """Rewrites those of the accelerated graphs that are among `sections`. Any other is static already."""
    device = Device.create(create_environment(), "cpu", None)
    cache = {} if contract.MAIN in sections else cache_scales(flatbuffer_utils.read_model(graphs[contract.MAIN]))
    watched = {name: WatchedGraph(device, graphs[name], cache, _packed(graphs[name]), name) for name in sections}
    others = {name: Graph(device, path, _packed(path)) for name, path in graphs.items() if name not in watched}
    has_head = contract.MTP_DRAFTER in graphs
    with Executor(others | watched, "cpu", has_head=has_head, mtp_tokens=manifest.mtp_tokens) as executor:
        for prompt in [*prompts, "\n\n".join(prompts)]:
            tokens = encode_prompt(
                prompt[: 8 * _LONGEST], language.tokenizer, language.template, PromptOptions(), context=_LONGEST
            )
            _answer(executor, tokens[: min(_LONGEST, executor.context // 2)])

    for section, graph in watched.items():
        if overflow := graph.overflow():
            _report_overflow(overflow, section, reports, allow_inaccurate=allow_inaccurate)
    scales = {
        name: {key: _HEADROOM * max(peak, 1e-6) / np.iinfo(np.int16).max for key, peak in graph.peaks().items()}
        for name, graph in watched.items()
    }
    del watched, others
    for path in graphs.values():
        Path(_packed(path)).unlink(missing_ok=True)
    if contract.MAIN in sections:
        cache = {key: scale for key, scale in scales[contract.MAIN].items() if contract.is_cache(key)}
        with rewrite_tflite(graphs[contract.AUX]) as aux:
            retype_cache_updates(aux, cache)
        digest = storage.short_hash(repr(sorted(cache.items())))
        manifest = dataclasses.replace(manifest, cache_scales=digest, ties_scales=True)
    for name, own in scales.items():
        graphs[name].with_suffix(".probed").unlink()
        with rewrite_tflite(graphs[name]) as model:
            make_static(model, own | cache, products=True)
    return manifest


def _report_overflow(overflow: str, section: str, reports: Reports, *, allow_inaccurate: bool) -> None:
    if section != contract.MAIN:
        reports.send(warning=f"{overflow} On an NPU its drafts will be rejected, which costs only speed.")
    elif allow_inaccurate:
        reports.send(warning=f"{overflow} Expect wrong text on an NPU, and run `check` there.")
    else:
        raise Error(
            f"{overflow} An NPU would give wrong text, so no bundle was written. Use --quantize int8 on the CPU or "
            "the GPU, or convert with --allow-inaccurate (allow_inaccurate=True) to have it anyway."
        )


def _packed(graph: Path) -> str:
    """A file for XNNPACK's copy of the weights, which would otherwise take memory."""
    return str(graph.with_suffix(".packed"))


def _answer(executor: Executor, prompt: Sequence[int]) -> None:
    """Answers a prompt greedily, with a chain of drafts before each pass.

    Wrong drafts belong to what the graphs must take.
    """
    executor.truncate(0)
    token, width = int(executor.prefill(prompt).argmax()), executor.widths[1]
    for _ in range(_ANSWER_PASSES):
        if not (room := executor.context - len(executor.tokens)):
            return
        chain, hidden_state = [token], None
        while executor.has_drafter and len(chain) < min(width, room, 4):
            tokens, probabilities, hidden_state = executor.draft(chain[-1], hidden_state)
            chain.append(int(tokens[probabilities.argmax()]) % executor.vocabulary_size)
        token = int(executor.verify(DraftTree.chain(chain)).logits[0].argmax())
        executor.commit([0])
