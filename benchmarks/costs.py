"""Start-up, size and conversion beside LiteRT-LM, on the CPU, as a Markdown table.

The engines take turns, each in a new process. Each ratio is against whichever LiteRT-LM export did better in that row.
"""

import statistics
from collections.abc import Callable

from tqdm import tqdm

import litert_executor as lx
from benchmarks.contestants import Arena
from benchmarks.exports import CONTEXT, LITERT_LM_RECIPES, OURS, common_arguments, export
from benchmarks.prompts import Requests
from benchmarks.reporting import print_row
from litert_executor.backends.litert.device import usable_cores

_REPEATS, _PROMPT = 11, 40
_LONG = "ours, context 32,768"


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--reuse", action="store_true", help="take the last run's bundles and conversion times")
    arguments = parser.parse_args()
    model, folder, again = arguments.model, arguments.folder, not arguments.reuse
    exports = {name: export(name, model, folder, again) for name in (*LITERT_LM_RECIPES, OURS)}
    exports[_LONG] = export(OURS, model, folder, again, context=32_768)
    request = Requests(lx.Bundle.open(exports[OURS].bundle)).filler(_PROMPT, 1, "Log")

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in exports}
    for _ in tqdm(range(_REPEATS + 1), "Loading"):
        for name, made in exports.items():
            with Arena(model, folder, arguments.threads, CONTEXT) as arena:
                worker = arena.start(OURS if name == _LONG else name, made.bundle).worker
                runs[name].append(worker.start_up | worker.ask(**request))

    def median(*keys: str) -> Callable[[str], float]:  # the first run fills the weight cache
        return lambda name: statistics.median(sum(run[key] for key in keys) for run in runs[name][1:])

    rows: dict[str, tuple[Callable[[str], float], float]] = {
        "Warm load, ms": (median("load_seconds"), 1e3),
        f"From a warm load to the first token of a {_PROMPT}-token prompt, ms": (
            median("load_seconds", "seconds"),
            1e3,
        ),
        "Peak memory by then, MB": (median("peak_bytes"), 1e-6),
        "Bundle, MB": (lambda name: exports[name].bundle.stat().st_size, 1e-6),
        "Conversion, s": (lambda name: exports[name].seconds, 1),
    }
    print(f"{model}, int8, context {CONTEXT}, {arguments.threads} threads\n")
    print_row("Lower is better", *exports, "ours over LiteRT-LM", heading=True)
    for title, (figure, unit) in rows.items():
        ratio = figure(OURS) / min(map(figure, LITERT_LM_RECIPES))
        print_row(title, *(f"{unit * figure(name):,.0f}" for name in exports), f"{ratio:.2f}×")


if __name__ == "__main__":
    main()
