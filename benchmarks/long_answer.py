"""Whether the host's time a token, and memory, stay flat over an answer of 2,000 tokens. Linux only.

The KV cache grows by design, so its share of the memory is shown apart.
"""

import time
from pathlib import Path
from typing import Any

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row

_MARKS = (200, 600, 1000, 1400, 2000)


def resident_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) * 1024 / 1e6


def main() -> None:
    arguments = common_arguments(__doc__, prompts=False).parse_args()
    with lx.load(export(OURS, arguments.model, arguments.folder).bundle) as llm:
        _answer(llm, "auto")  # LiteRT gives a signature its scratch memory when it first runs
        for drafter in ("none", "auto"):
            print_row(f"{drafter}, up to token", *(f"{mark:,}" for mark in _MARKS), heading=True)
            titles = ("Host ms a token", "Host ms a piece", "Resident MB", "Cache in use, MB")
            for title, *figures in zip(titles, *_answer(llm, drafter), strict=True):
                print_row(title, *(f"{figure:.2f}" if "ms" in title else f"{figure:.0f}" for figure in figures))
            print()


def _answer(llm: lx.Model, drafter: str) -> list[tuple[float, ...]]:
    """It samples, since a greedy answer of this length is one sentence over and over, which drafts too well."""
    executor, columns = llm.executor, list[tuple[float, ...]]()
    executor.truncate(0)
    options: dict[str, Any] = {"max_tokens": _MARKS[-1] + 1, "temperature": 1.0, "seed": 0, "ignore_eos": True}
    stream = llm.stream("Tell a long story.", drafter=drafter, **options)
    next(stream)
    prompt = done = executor.revision[1]
    mark, pieces = time.perf_counter() - executor.graph_seconds, 0
    for _ in stream:
        pieces += 1
        if (cached := executor.revision[1]) - prompt >= _MARKS[len(columns)] - 8:
            host = 1e3 * (time.perf_counter() - executor.graph_seconds - mark)
            cache = sum(buffer.array.nbytes for buffer in executor._verifying[1, executor.slots].caches.buffers)
            columns.append((host / (cached - done), host / pieces, resident_megabytes(), cache / 1e6))
            if len(columns) == len(_MARKS):
                break
            mark, pieces, done = time.perf_counter() - executor.graph_seconds, 0, cached
    return columns


if __name__ == "__main__":
    main()
