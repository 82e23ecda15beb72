"""What each shape of pass costs, beside the limit that memory bandwidth sets, and what the host copies for it."""

import concurrent.futures
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row
from litert_executor.bundle import contract
from litert_executor.runtime.device import usable_cores

_ROUNDS, _PASSES = 8, 3
_STREAMED_BYTES = 256 << 20  # a thread; far more than any CPU cache


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--bundles", nargs="*", type=Path, default=[], help="more bundles to take turns with")
    arguments = parser.parse_args()
    paths = [export(OURS, arguments.model, arguments.folder).bundle, *arguments.bundles]
    models = {path: lx.load(path) for path in paths}
    arrays = [np.ones(_STREAMED_BYTES // 4, np.float32) for _ in range(usable_cores())]
    first = models[paths[0]].executor

    print_row(
        "Bundle", "Slots", "MB read", *(f"Width {w}, ms" for w in first.widths), "GB/s", "Limit, ms", heading=True
    )
    for slots in first._cache.sizes:
        for model in models.values():
            model.executor.prefill([5] * (slots - 1 - len(model.executor.tokens)))
        times: dict[tuple[Path, int], list[float]] = {}
        rates = []
        for _ in range(_ROUNDS):
            rates.append(_bandwidth(arrays))
            for path, model in models.items():
                for width in first.widths:
                    times.setdefault((path, width), []).extend(_timed(model.executor, width) for _ in range(_PASSES))
        rate = statistics.median(rates)
        for path, model in models.items():
            caches = model.executor._verifying[1, slots].caches.buffers
            read = _weight_bytes(path) + sum(buffer.fetch().nbytes for buffer in caches)
            cells = (f"{1e3 * statistics.median(times[path, width]):.1f}" for width in first.widths)
            quantize = lx.Bundle.open(path).manifest().quantize
            print_row(
                quantize, f"{slots:,}", f"{read / 1e6:.0f}", *cells, f"{rate / 1e9:.1f}", f"{1e3 * read / rate:.1f}"
            )
    _print_copies(first._verifying[first.widths[1], first._cache.sizes[0]])


def _timed(executor: Any, width: int) -> float:
    before = executor.graph_seconds
    executor.score(lx.DraftTree([5], [-1]), width)
    return executor.graph_seconds - before


def _bandwidth(arrays: list[Any]) -> float:
    """Bytes a second, with every core reading its own array."""
    with concurrent.futures.ThreadPoolExecutor(len(arrays)) as pool:
        start = time.perf_counter()
        list(pool.map(np.max, arrays))
        return sum(array.nbytes for array in arrays) / (time.perf_counter() - start)


def _weight_bytes(path: Path) -> int:
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(lx.Bundle.open(path).read(contract.MAIN)))
    return sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)


def _print_copies(pipeline: Any) -> None:
    ports = (contract.EMBEDDINGS, contract.COS, contract.SIN, contract.MASK)
    inputs = sum(pipeline.main.inputs[port].fetch().nbytes for port in ports)
    row = sum(buffer.fetch().nbytes for buffer in pipeline.slices.buffers) // pipeline.shape.rows
    print(
        f"\nFor a pass of {pipeline.shape.rows} rows over {pipeline.shape.slots} slots, the host writes "
        f"{inputs:,} bytes of inputs, and {row:,} of cache for each token that it keeps. It reads the "
        f"{pipeline.main.outputs[contract.LOGITS].fetch().nbytes:,} bytes of logits in place."
    )


if __name__ == "__main__":
    main()
