"""Prefill, loading, memory, size and conversion beside stock LiteRT-LM, on the CPU, as a Markdown table.

The engines take turns. Each ratio is against whichever stock export did better in that row.
"""

import contextlib
import statistics
from collections.abc import Callable, Mapping

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import CONTEXT, OURS, STOCK, Export, common_arguments, export
from benchmarks.reporting import check_same_prompt, print_row, rendered
from benchmarks.worker import Worker
from litert_executor.runtime.device import usable_cores
from litert_executor.text.tokenizer import JsonTokenizer

Run = dict[str, float]
_REPEATS = 15
_FILLER = "The old ferry crosses the river twice a day, and the pilot writes down the height of the water each time. "


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--reuse", action="store_true", help="take the last run's bundles and conversion times")
    arguments = parser.parse_args()
    exports = {name: export(name, arguments.model, arguments.folder, not arguments.reuse) for name in (OURS, *STOCK)}

    def start(name: str) -> Worker:
        return Worker(
            OURS if name == OURS else "stock", exports[name].bundle, threads=arguments.threads, context=CONTEXT
        )

    loads = _time_loads(start, _REPEATS)
    bundle = lx.Bundle.open(exports[OURS].bundle)
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(start(name)) for name in exports}
        short, long = (_prefills(workers, _text_of(count, bundle), _REPEATS) for count in (40, 700))
        workers[OURS].ask(text=_text_of(40, bundle), max_tokens=128, drafter="auto")  # drafting takes memory too
        workers[OURS].ask(text=_text_of(700, bundle), max_tokens=128, drafter="auto")
        full = _prefills(workers, _text_of(CONTEXT - 100, bundle), 1)  # so that the peak is that of a full cache

    print(f"{arguments.model}, int8, context {CONTEXT}, {arguments.threads} CPU threads\n")
    _print_costs(exports, loads, short, long, full)


def _time_loads(start: Callable[[str], Worker], repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in (OURS, *STOCK)}
    for _ in tqdm(range(repeats + 1), "Loading"):
        for name in seconds:
            with start(name) as worker:
                seconds[name].append(worker.start_up["load_seconds"])
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}  # the first fills the weight cache


def _text_of(count: int, bundle: lx.Bundle) -> str:
    """A prompt of `count` tokens: a chat turn, cut short."""
    tokenizer = JsonTokenizer(bundle.tokenizer_json())
    text = rendered(_FILLER * count, bundle)
    sizes = range(count, 20 * count)
    return text[: next(size for size in sizes if len(tokenizer.encode(text[:size], add_start=True)) >= count)]


def _prefills(workers: Mapping[str, Worker], text: str, repeats: int) -> dict[str, Run]:
    """The median of each figure, for an answer of one token, after a turn to warm up."""
    turns = [
        {name: worker.ask(text=text, max_tokens=1) for name, worker in workers.items()}
        for _ in tqdm(range(repeats + 1), "Prefilling")
    ][1:]
    check_same_prompt(turns[0].values())
    return {
        name: {key: statistics.median(turn[name][key] for turn in turns) for key in turns[0][name]} for name in workers
    }


def _print_costs(
    exports: Mapping[str, Export],
    loads: Mapping[str, float],
    short: Mapping[str, Run],
    long: Mapping[str, Run],
    full: Mapping[str, Run],
) -> None:
    rows: dict[str, Callable[[str], float]] = {
        "Prefill of 700 tokens, ms": lambda name: 1e3 * long[name]["prefill_seconds"],
        "First token of a 40-token prompt, ms": lambda name: 1e3 * short[name]["seconds"],
        "Peak memory, MB": lambda name: full[name]["peak_bytes"] / 1e6,
        "Warm load, ms": lambda name: 1e3 * loads[name],
        "Bundle size, MB": lambda name: exports[name].bundle.stat().st_size / 1e6,
        "Conversion, s": lambda name: exports[name].seconds,
    }
    print_row("Lower is better", *STOCK, OURS, "ours over the better stock", heading=True)
    for title, figure in rows.items():
        ratio = figure(OURS) / min(map(figure, STOCK))
        print_row(title, *(f"{figure(name):,.0f}" for name in (*STOCK, OURS)), f"{ratio:.2f}×")


if __name__ == "__main__":
    main()
