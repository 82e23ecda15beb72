"""What a bundle's own `decode` makes of a short text, to hold every other signature to."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import IN_MEMORY
from litert_executor.backends.litert.in_place_graph import InPlaceGraph, place_chain
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.executor.executor import Executor
from litert_executor.executor.layout import CpuLayout
from litert_executor.executor.stages import Stages
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import compatibility, outline
from litert_executor.graph.dataflow import PatternError

_TOKENS, _LEAD = 20, 6  # of the text, and of those before the first row that is compared
# Errors as a share of the spread of a row's logits; another row's logits have about 1. With quantized weights a few
# rows magnify any rounding, so there the limit is for three rows in four. Our own products round less than XNNPACK's,
# by 0.14 for SmolLM2-135M.
_WORST_FLOAT, _QUANTIZED, _QUANTIZED_AND_FUSED = 2e-3, 0.2, 0.4


class Reference(NamedTuple):
    """What the bundle's own decode, and its own drafter after that, make of a text."""

    tokens: list[int]
    logits: NDArray[np.float32]
    draft: NDArray[np.float32] | None  # the drafter's hidden state after the whole text and its first token
    layout: CpuLayout


def reference_of(bundle: Bundle, device: Device, folder: Path) -> Reference:
    ports, window = outline.signature_ports(bundle, contract.MAIN), bundle.local_window()
    name, drafter = cpu_layout.decode_name(ports) or "", compatibility.usable_drafter(bundle)
    graph = InPlaceGraph(device, bundle.mapped(contract.MAIN)[1], IN_MEMORY)
    graph.prepare([name])
    decode = graph.bind(name)
    stages = Stages.without_rope(BundleGraphs(device, bundle, folder), decode.inputs, window)
    caches = contract.caches_among(decode.inputs)

    def run(token: int, position: int) -> NDArray[np.float32]:
        place_chain(decode.inputs, position, 1, window)
        stages.embed(decode.inputs, [token])
        decode.run()
        return decode.outputs[contract.LOGITS].fetch()[0, 0].copy()

    vocabulary = min(decode.outputs[contract.LOGITS].shape[-1], 20_000)  # the later tokens are rare ones
    tokens = np.random.default_rng(0).integers(vocabulary // 50, vocabulary, _TOKENS // 2).tolist() * 2
    run(tokens[0], 2)
    axes = [_slot_axis(cache.fetch()) for cache in caches]
    if len(sizes := {cache.shape[axis] for cache, axis in zip(caches, axes, strict=True)}) > 1:
        raise PatternError(f"it has ring-buffer caches, of {' and '.join(map(str, sorted(sizes)))} slots")
    tokens = tokens[: min(sizes) - 1]
    logits, draft = np.stack([run(token, position) for position, token in enumerate(tokens)]), None
    if not np.isfinite(logits).all():
        raise PatternError("its decode gives logits that are not numbers")
    if drafter:
        step_graph = InPlaceGraph(device, bundle.mapped(contract.MTP_DRAFTER)[1])
        step_graph.share_buffers_of(graph)
        step, state = step_graph.bind(drafter), decode.outputs[contract.ACTIVATIONS].fetch()
        place_chain(step.inputs, len(tokens) - 1, 1, window)
        embedding, _ = stages.embedders[contract.EMBEDDINGS].run(tokens[:1])
        step.inputs[contract.ACTIVATIONS].write(np.concatenate([embedding, state], axis=-1))
        step.run()
        draft = step.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, 0].copy()
    if not np.allclose(
        run(tokens[1], 1), logits[1], atol=_WORST_FLOAT * logits[1].std()
    ):  # now with later slots filled
        raise PatternError("its mask does not hide later slots")
    return Reference(
        tokens, logits, draft, CpuLayout(cpu_layout.shapes(ports, min(sizes)), axes, False, window, drafter, window)
    )


def _slot_axis(cache: NDArray[np.generic]) -> int:
    """The axis of the slots, in a cache whose third slot alone has been written. Sizes alone may not tell it."""
    written = np.nonzero(cache)
    axes = [axis for axis in (1, 2, 3) if len(written[axis]) and (written[axis] == 2).all()]
    if not axes:
        raise PatternError("its decode does not write one slot of each cache")
    return max(axes, key=lambda axis: cache.shape[axis])


def compare(executor: Executor, reference: Reference, *, is_float: bool) -> None:
    """Raises `PatternError` if one of the executor's signatures disagrees with the reference."""
    limit = _WORST_FLOAT if is_float else _QUANTIZED_AND_FUSED if executor.backend.is_batch_invariant else _QUANTIZED
    for what, found, expected in _results(executor, reference):
        errors = (found - expected).std(axis=-1) / expected.std(axis=-1)
        error = np.quantile(errors, 1.0 if is_float else 0.75)
        if not (error <= limit and np.isfinite(errors).all()):
            raise PatternError(
                f"{what} differs from its own decode's results by {error:.2g}, where {limit:g} is allowed"
            )


def _results(
    executor: Executor, reference: Reference
) -> Iterator[tuple[str, NDArray[np.float32], NDArray[np.float32]]]:
    """What each signature gives, and what it should. Verify passes take a tree, where they can."""
    tokens, logits, lead = reference.tokens, reference.logits, min(_LEAD, len(reference.tokens) // 2)
    for rows in executor.prefill_lengths[1:]:
        executor.truncate(0)
        last = executor.prefill_chunk(tokens[:lead], rows)
        if last is not None:
            yield f"the last row of a prefill of {rows} rows", last[None], logits[lead - 1 : lead]
        found = [executor.prefill([token]) for token in tokens[executor.length : lead + 2]]
        yield f"a prefill of {rows} rows", np.stack(found), logits[lead + 2 - len(found) : lead + 2]
    for width in reversed(executor.widths):
        executor.truncate(min(lead, executor.length))
        begin, found = executor.length, []
        while rest := tokens[executor.length : executor.length + max(width - 1, 1)]:
            decoy = [(rest[0] + 1) % executor.vocabulary_size] if executor.takes_trees and width > 1 else []
            path = [0, *range(1 + len(decoy), len(decoy) + len(rest))]
            tree = DraftTree([rest[0], *decoy, *rest[1:]], [-1, *[0] * len(decoy), *path[:-1]])
            found.append(executor.verify(tree, width).logits[path])
            executor.commit(path)
        yield f"a pass of {width} rows", np.concatenate(found), logits[begin:]
    if reference.draft is not None and executor.has_drafter:
        yield "its drafter", executor.draft(tokens[0], None).hidden_state[None], reference.draft[None]
