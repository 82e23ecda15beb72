"""What each width of pass costs, on the CPU, with fused attention, with XNNPACK's products, and in plain graphs."""

import statistics
from pathlib import Path
from unittest import mock

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.litert.device import create_environment
from litert_executor.executor.npu_executor import PlainExecutor

_ROUNDS = 15


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--lengths", nargs="+", type=int, default=[300, 4000], help="cached tokens, in rising order")
    parser.add_argument("--bundles", nargs="*", type=Path, default=[], help="more bundles to take turns with")
    arguments = parser.parse_args()
    ours = lx.Bundle.open(export(OURS, arguments.model, arguments.folder, context=arguments.context).bundle)
    environment, bundles = create_environment(), [ours, *map(lx.Bundle.open, arguments.bundles)]
    executors = {bundle.manifest().quantize: lx.NpuExecutor(environment, bundle) for bundle in bundles}
    widths = executors["int8"].widths
    if (recipe := Recipe.of("int8")).has_linears:
        with mock.patch.object(Recipe, "of", return_value=recipe._replace(has_linears=False)):
            executors["int8, XNNPACK's products"] = lx.NpuExecutor(environment, ours)
    executors["int8, plain graphs"] = PlainExecutor(environment, ours)

    print_row("ms a pass", "Cached tokens", *(f"Width {width}" for width in widths), heading=True)
    for length in arguments.lengths:
        able = {name: executor for name, executor in executors.items() if executor.context > length + widths[-1]}
        for executor in able.values():
            executor.prefill([5] * (length - len(executor.tokens)))
        rounds = [{(name, w): _timed(able[name], w) for name in able for w in widths} for _ in range(_ROUNDS)]
        for name in able:
            cells = (f"{1e3 * statistics.median(one[name, width] for one in rounds):.1f}" for width in widths)
            print_row(name, f"{length:,}", *cells)


def _timed(executor: lx.NpuExecutor, width: int) -> float:
    before = executor.graph_seconds
    executor.score(lx.DraftTree.chain([5] * width), width)
    return executor.graph_seconds - before


if __name__ == "__main__":
    main()
