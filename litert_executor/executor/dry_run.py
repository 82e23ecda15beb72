"""The child process that tries one strategy for a bundle in the CPU/GPU layout. Its arguments are not public.

It derives the graphs that the strategy needs, runs every signature, and compares the logits with those of the
bundle's own `decode`.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends import weight_cache
from litert_executor.backends.cpu import derivation
from litert_executor.backends.cpu.attention_extraction import Caches, cache_sizes
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, InPlaceGraph, place_chain
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import CPU_SHAPES
from litert_executor.errors import AcceleratorError
from litert_executor.executor.executor import Executor
from litert_executor.executor.layout import CpuLayout
from litert_executor.executor.preparation import EXIT_CANNOT_RUN, EXIT_CANNOT_WRITE, MEMORY_HINT, Preparation, Strategy
from litert_executor.executor.stages import Stages
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import compatibility, outline
from litert_executor.graph.dataflow import PatternError
from litert_executor.store import storage

_CHAIN_WIDTHS = (4, 8)
_REFERENCE_TOKENS = 20
_PROMPT_TOKENS = 6  # of those, which are prefilled before a verify pass
_COMMON_TOKENS = 20_000  # the later ones of a vocabulary are rare
_TEST_SLOT = 2  # is written first, to find the caches' slot axes

# Errors as a share of the spread of a row's logits. Another row's logits would have about 1.
_FLOAT_TOLERANCE = 2e-3
_QUANTIZED_TOLERANCE = 0.2
_FUSED_QUANTIZED_TOLERANCE = 0.4  # our matmuls round less than XNNPACK's, by 0.14 for SmolLM2-135M
_QUANTIZED_SHARE_OF_ROWS = 0.75  # that must be within the tolerance, since a few rows magnify any rounding

_Floats = NDArray[np.float32]


class _Reference(NamedTuple):
    """The outputs of the bundle's own decode and drafter on a short text."""

    tokens: list[int]
    logits: _Floats  # [tokens, vocabulary]
    draft: _Floats | None  # the drafter's hidden state after the whole text and then its first token
    layout: CpuLayout  # of the bundle's own graphs


def main(path: str, checksum: str, folder: str, strategy: str, threads: str) -> int:
    """Prints the `Preparation`, or why the strategy fails. A failure of the machine ends it with a traceback."""
    result_stream = os.fdopen(os.dup(1), "w")  # libraries print to stdout
    os.dup2(2, 1)
    bundle = Bundle.open(path)
    device = Device.create(create_environment(), "cpu", int(threads))
    if bundle.graphs_checksum() != checksum:
        sys.exit("the file has been replaced since it was opened")
    try:
        status = 0
        result = _dry_run(bundle, Path(folder), Strategy(strategy), device).to_json()
    except OSError as error:
        if error.errno not in storage.CANNOT_WRITE:
            raise
        status = EXIT_CANNOT_WRITE
        result = str(error.strerror)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # a file that was altered can make any code fail in any way
        status = EXIT_CANNOT_RUN
        result = _reason(error)
    with result_stream:
        result_stream.write(f"\n{result}")
    return status


def _reason(error: Exception) -> str:
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    if isinstance(error, PatternError):
        return first_sentence
    hint = MEMORY_HINT if isinstance(error, AcceleratorError) else ""
    return f"{type(error).__name__}: {first_sentence}{hint}"


def _dry_run(bundle: Bundle, folder: Path, strategy: Strategy, device: Device) -> Preparation:
    reference = _run_reference(bundle, device, folder)
    preparation = _derive(bundle, folder, strategy, device, reference.layout)
    layout = preparation.layout
    graphs = BundleGraphs(device, bundle, folder)
    backend = preparation.load(graphs, folder)
    executor = Executor(graphs, "cpu", has_head=bool(layout.drafter), mtp_tokens=None, backend=backend, layout=layout)
    _compare(executor, reference, is_float=preparation.quantization == "none")
    return preparation


def _run_reference(bundle: Bundle, device: Device, folder: Path) -> _Reference:
    ports = outline.signature_ports(bundle, contract.MAIN)
    window = bundle.local_window()
    decode_name = cpu_layout.decode_name(ports) or ""
    drafter_name = compatibility.usable_drafter(bundle)
    graph = InPlaceGraph(device, bundle.mapped(contract.MAIN), IN_MEMORY)
    graph.prepare([decode_name])
    decode = graph.bind(decode_name)
    stages = Stages.without_rope(BundleGraphs(device, bundle, folder), decode.inputs, window)

    def run_decode(token: int, position: int) -> _Floats:
        place_chain(decode.inputs, position, 1, window)
        stages.embed(decode.inputs, [token])
        decode.run()
        return decode.outputs[contract.LOGITS].fetch()[0, 0].copy()

    vocabulary = min(decode.outputs[contract.LOGITS].shape[-1], _COMMON_TOKENS)
    tokens = np.random.default_rng(0).integers(vocabulary // 50, vocabulary, _REFERENCE_TOKENS // 2).tolist() * 2
    run_decode(tokens[0], _TEST_SLOT)
    caches = contract.caches_among(decode.inputs)
    slot_axes = [_slot_axis(cache.fetch()) for cache in caches]
    sizes = sorted({cache.shape[axis] for cache, axis in zip(caches, slot_axes, strict=True)})
    if len(sizes) > 1:
        raise PatternError(f"it has ring-buffer caches, of {' and '.join(map(str, sizes))} slots")
    tokens = tokens[: sizes[0] - 1]
    logits = np.stack([run_decode(token, position) for position, token in enumerate(tokens)])
    if not np.isfinite(logits).all():
        raise PatternError("its decode gives logits that are not numbers")

    draft = None
    if drafter_name:
        drafter_graph = InPlaceGraph(device, bundle.mapped(contract.MTP_DRAFTER))
        drafter_graph.share_buffers_of(graph)
        drafter = drafter_graph.bind(drafter_name)
        hidden_state = decode.outputs[contract.ACTIVATIONS].fetch()
        place_chain(drafter.inputs, len(tokens) - 1, 1, window)
        embedding, _ = stages.embedders[contract.EMBEDDINGS].run(tokens[:1])
        drafter.inputs[contract.ACTIVATIONS].write(np.concatenate([embedding, hidden_state], axis=-1))
        drafter.run()
        draft = drafter.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, 0].copy()

    with_later_slots_filled = run_decode(tokens[1], 1)
    if not np.allclose(with_later_slots_filled, logits[1], atol=_FLOAT_TOLERANCE * logits[1].std()):
        raise PatternError("its mask does not hide later slots")
    layout = CpuLayout(cpu_layout.shapes(ports, sizes[0]), slot_axes, False, window, drafter_name, window)
    return _Reference(tokens, logits, draft, layout)


def _slot_axis(cache: NDArray[np.generic]) -> int:
    """The axis of the slots, in a cache of which only `_TEST_SLOT` has been written. Its shape may be ambiguous."""
    written = np.nonzero(cache)
    axes = [axis for axis in (1, 2, 3) if len(written[axis]) and (written[axis] == _TEST_SLOT).all()]
    if not axes:
        raise PatternError("its decode does not write one slot of each cache")
    return max(axes, key=lambda axis: cache.shape[axis])


def _derive(bundle: Bundle, folder: Path, strategy: Strategy, device: Device, own: CpuLayout) -> Preparation:
    """Writes the graphs that a strategy needs into the bundle's folder in the cache."""
    without_verify = {name: shape for name, shape in own.shapes.items() if shape.role is not Role.VERIFY}
    if strategy is Strategy.PLAIN:
        return Preparation(dataclasses.replace(own, shapes=without_verify, drafter=None), "other", {})

    decode_name = next(name for name, shape in own.shapes.items() if shape.role is Role.DECODE)
    slots = own.shapes[decode_name].slots
    decode = derivation.Source(bundle, contract.MAIN, decode_name)
    caches = contract.caches_among(outline.signature_ports(bundle, contract.MAIN)[decode_name].inputs)
    quantization = decode.quantization()
    if quantization == "none" and any(cache.type != "float32" for cache in caches):
        quantization = "other"
    if strategy is Strategy.OWN_VERIFY:
        return Preparation(own, quantization, {})

    files: dict[str, str] = {}

    @contextlib.contextmanager
    def writing(section: str) -> Iterator[BinaryIO]:
        with storage.scratch_folder(folder / section) as scratch:
            partial = scratch / "graph"
            with partial.open("wb") as file:
                yield file
            files[section] = weight_cache.publish(partial, folder, f"{section}_{strategy.value}", ".tflite").name

    if strategy is Strategy.CHAINS:
        shapes = _shapes(Role.VERIFY, _CHAIN_WIDTHS, slots)
        with writing(contract.MAIN) as file:
            derivation.write_with_chains(decode, shapes, file)
        return Preparation(dataclasses.replace(own, shapes=without_verify | shapes), quantization, files)

    widths, lengths = CPU_SHAPES
    shapes = (
        _shapes(Role.DECODE, [1], slots) | _shapes(Role.VERIFY, widths, slots) | _shapes(Role.CHUNK, lengths, slots)
    )
    sizes = cache_sizes([cache.shape for cache in caches], own.slot_axes)
    fusing = derivation.Fusing(Caches(sizes, slots, own.window), Recipe.of(quantization), device)
    with writing(contract.MAIN) as file:
        window = derivation.write_fused_main(decode, shapes, fusing, file)
    drafter_window = None
    if own.drafter:
        drafter = derivation.Source(bundle, contract.MTP_DRAFTER, own.drafter)
        with writing(contract.MTP_DRAFTER) as file:
            drafter_window = derivation.write_fused_drafter(drafter, fusing, file)
    return Preparation(CpuLayout(shapes, own.slot_axes, True, window, own.drafter, drafter_window), quantization, files)


def _shapes(role: Role, widths: Iterable[int], slots: int) -> dict[str, Shape]:
    return {f"derived_{role.value}_{rows}": Shape(role, rows, slots) for rows in widths if rows <= slots}


def _compare(executor: Executor, reference: _Reference, *, is_float: bool) -> None:
    """Raises `PatternError` if one of the executor's signatures disagrees with the reference."""
    quantized_tolerance = _FUSED_QUANTIZED_TOLERANCE if executor.backend.is_batch_invariant else _QUANTIZED_TOLERANCE
    tolerance = _FLOAT_TOLERANCE if is_float else quantized_tolerance
    for subject, actual, expected in _outputs(executor, reference):
        errors = (actual - expected).std(axis=-1) / expected.std(axis=-1)
        error = np.quantile(errors, 1.0 if is_float else _QUANTIZED_SHARE_OF_ROWS)
        if not (error <= tolerance and np.isfinite(errors).all()):
            raise PatternError(
                f"{subject} differs from its own decode's results by {error:.2g}, where {tolerance:g} is allowed"
            )


def _outputs(executor: Executor, reference: _Reference) -> Iterator[tuple[str, _Floats, _Floats]]:
    """For each signature: its description, the rows that it gives, and the reference's."""
    tokens, logits, draft, _ = reference
    prompt_length = min(_PROMPT_TOKENS, len(tokens) // 2)
    for rows in executor.prefill_lengths[1:]:
        executor.truncate(0)
        last_row = executor.prefill_chunk(tokens[:prompt_length], rows)
        if last_row is not None:
            yield f"the last row of a prefill of {rows} rows", last_row[None], logits[None, prompt_length - 1]
        following = slice(executor.length, prompt_length + 2)  # their logits show whether the KV cache is right
        decoded = [executor.prefill([token]) for token in tokens[following]]
        yield f"a prefill of {rows} rows", np.stack(decoded), logits[following]
    for width in reversed(executor.widths):
        start = min(prompt_length, executor.length)
        executor.truncate(start)
        step = max(width - 1, 1)
        passes = [_verify(executor, tokens[at : at + step], width) for at in range(start, len(tokens), step)]
        yield f"a pass of {width} rows", np.concatenate(passes), logits[start:]
    if draft is not None and executor.has_drafter:
        yield "its drafter", executor.draft(tokens[0], None).hidden_state[None], draft[None]


def _verify(executor: Executor, tokens: list[int], width: int) -> _Floats:
    """Verifies and commits a chain, and returns its logits. Where trees work, a wrong branch lies in row 1."""
    tree = DraftTree.chain(tokens)
    path = list(range(len(tokens)))
    if executor.takes_trees and width > 1:
        wrong_token = (tokens[0] + 1) % executor.vocabulary_size
        path = [0, *range(2, len(tokens) + 1)]
        tree = DraftTree([tokens[0], wrong_token, *tokens[1:]], [-1, 0, *path[:-1]])
    logits = executor.verify(tree, width).logits[path]
    executor.commit(path)
    return logits


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
