"""Finds the scales of a16w8, by having the int8 graphs answer prompts and watching how large each tensor gets."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from converters.quantize.static import cache_scales, make_static, measured, retype_cache_updates
from drafters.errors import Error
from drafters.tree import DraftTree
from litert_executor import storage
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.executor.executor import Executor
from litert_executor.runtime.device import Device, create_environment
from litert_executor.runtime.graph import Graph, Signature
from litert_executor.runtime.graph_editing import SignatureEditor
from litert_executor.runtime.tflite_writer import rewrite_tflite, write_tflite
from litert_executor.text.language import Language
from litert_executor.text.prompt import encode_prompt

_HEADROOM = 2.0  # one bit, for text that goes beyond the prompts
_ANSWER_PASSES = 16
_LONGEST = 1024  # tokens of a prompt
_PROBE = "probe_"


class _Watched(Graph):
    """Its signatures have an output for each measured tensor, and note the largest value there."""

    def __init__(self, device: Device, path: Path, scales: Mapping[str, float], *, is_main: bool) -> None:
        """`scales` are those of the cache, if the main model is static already."""
        model, self.peaks = flatbuffer_utils.read_model(path), dict[str, float]()
        if scales:
            make_static(model, scales, products=False, attention=False)
        self._keys: dict[str, list[tuple[str, str]]] = {}  # by signature: each key, and the port that shows it
        for graph in (SignatureEditor(model, signature) for signature in model.signatureDefs):
            ports = {index: name for side in ("inputs", "outputs") for name, index in graph.ports(side).items()}
            found = [(key, index) for key, index in measured(graph, attention=is_main)]
            probes = {f"{_PROBE}{is_main}{index}": index for _, index in found if index not in ports}
            graph.set_ports("outputs", graph.ports("outputs") | probes)
            ports |= {index: name for name, index in probes.items()}
            shown = [(key, ports[index]) for key, index in found if not contract.is_cache(ports[index])]
            self._keys[graph.signature.signatureKey.decode()] = list(dict.fromkeys(shown))
        write_tflite(model, probed := path.with_suffix(".probed"))
        super().__init__(device, probed, _packed(path))

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        signature = super().bind(name, groups)
        buffers = signature.inputs | signature.outputs

        def run() -> None:
            signature.run()
            for key, port in self._keys[name]:
                values = (signature.inputs if key.startswith("into") and port in signature.inputs else buffers)[port]
                peak = max(float(values.fetch().max()), -float(values.fetch().min()))
                if not math.isfinite(peak):
                    raise Error(f"A tensor of {name} is not finite on the calibration prompts. Check the checkpoint.")
                self.peaks[key] = max(self.peaks.get(key, 0.0), peak)

        return dataclasses.replace(signature, _run=run)

    def scales(self) -> dict[str, float]:
        return {key: _HEADROOM * max(peak, 1e-6) / np.iinfo(np.int16).max for key, peak in self.peaks.items()}


def quantize_statically(
    graphs: Mapping[str, Path],
    sections: Collection[str],
    manifest: Manifest,
    language: Language,
    prompts: Sequence[str],
) -> Manifest:
    """Rewrites those of the accelerated graphs that are among `sections`. Any other is static already."""
    device = Device.create(create_environment(), "cpu", None)
    cache = {} if contract.MAIN in sections else cache_scales(flatbuffer_utils.read_model(graphs[contract.MAIN]))
    watched = {name: _Watched(device, graphs[name], cache, is_main=name == contract.MAIN) for name in sections}
    others = {name: Graph(device, path, _packed(path)) for name, path in graphs.items() if name not in watched}
    has_head = contract.MTP_DRAFTER in graphs
    with Executor(others | watched, "cpu", has_head=has_head, mtp_tokens=manifest.mtp_tokens) as executor:
        for prompt in [*prompts, "\n\n".join(prompts)]:
            tokens = encode_prompt(
                prompt[: 8 * _LONGEST], language.tokenizer, language.template, raw=False, context=_LONGEST
            )
            _answer(executor, tokens[: min(_LONGEST, executor.context // 2)])

    scales = {name: graph.scales() for name, graph in watched.items()}
    del watched, others
    for path in graphs.values():
        Path(_packed(path)).unlink(missing_ok=True)
    if contract.MAIN in sections:
        cache = {key: scale for key, scale in scales[contract.MAIN].items() if contract.is_cache(key)}
        with rewrite_tflite(graphs[contract.AUX]) as aux:
            retype_cache_updates(aux, cache)
        manifest = dataclasses.replace(manifest, cache_scales=storage.short_hash(repr(sorted(cache.items()))))
    for name, own in scales.items():
        graphs[name].with_suffix(".probed").unlink()
        with rewrite_tflite(graphs[name]) as model:
            make_static(model, own | cache, products=True, attention=name == contract.MAIN)
    return manifest


def _packed(graph: Path) -> str:
    """A file for XNNPACK's copy of the weights, which would otherwise take memory."""
    return str(graph.with_suffix(".packed"))


def _answer(executor: Executor, prompt: Sequence[int]) -> None:
    """Greedily, with a chain of drafts before each pass. Wrong drafts belong to what the graphs must take."""
    executor.truncate(0)
    token, width = int(executor.prefill(prompt).argmax()), executor.widths[1]
    for _ in range(_ANSWER_PASSES):
        if not (room := executor.context - len(executor.tokens)):
            return
        chain, activations = [token], None
        while executor.has_drafter and len(chain) < min(width, room, 4):
            tokens, probabilities, activations = executor.draft(chain[-1], activations)
            chain.append(int(tokens[probabilities.argmax()]) % executor.vocabulary_size)
        token = int(executor.verify(DraftTree.chain(chain)).logits[0].argmax())
        executor.commit([0])
