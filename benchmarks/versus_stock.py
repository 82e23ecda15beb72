"""Runs litert-executor beside stock LiteRT-LM, on the CPU, and prints Markdown tables.

The engines take turns on every prompt. Each ratio is against whichever stock export did better in that row.
"""

import contextlib
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import CONTEXT, OURS, STOCK, Export, chosen_prompts, common_arguments, export
from benchmarks.worker import Worker
from litert_executor.cli.prompt_files import BenchPrompt
from litert_executor.runtime.device import usable_cores
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import Tokenizer

Run = dict[str, float]
_FILLER = "The old ferry crosses the river twice a day, and the pilot writes down the height of the water each time. "


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--quick", action="store_true", help="two prompts a category, few repeats, and --reuse")
    parser.add_argument("--reuse", action="store_true", help="take the last run's bundles and conversion times")
    arguments = parser.parse_args()
    prompts = chosen_prompts(arguments.prompts, arguments.limit or (2 if arguments.quick else None))
    repeats = 5 if arguments.quick else 15
    again = not (arguments.quick or arguments.reuse)
    exports = {name: export(name, arguments.model, arguments.folder, again) for name in (OURS, *STOCK)}

    def start(name: str) -> Worker:
        return Worker("ours" if name == OURS else "stock", exports[name].bundle, arguments.threads, CONTEXT)

    loads = _time_loads(start, repeats)
    bundle = lx.Bundle.open(exports[OURS].bundle)
    drafters = ["none", "context", *(["mtp"] if bundle.manifest().mtp_tokens else []), "auto"]
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(start(name)) for name in exports}
        short, long = (_prefills(workers, _text_of(count, bundle), repeats) for count in (40, 700))
        decodes = _decodes(workers, drafters, prompts, bundle)
        full = _prefills(workers, _text_of(CONTEXT - 100, bundle), 1)  # so that the peak is that of a full cache

    print(f"{arguments.model}, int8, context {CONTEXT}, {arguments.threads} CPU threads, {len(prompts)} prompts\n")
    _print_decoding(drafters, prompts, decodes)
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
    tokenizer = Tokenizer(bundle.tokenizer_json())
    text = _rendered(_FILLER * count, bundle)
    sizes = range(count, 20 * count)
    return text[: next(size for size in sizes if len(tokenizer.encode(text[:size], add_start=True)) >= count)]


def _rendered(text: str, bundle: lx.Bundle) -> str:
    manifest = bundle.manifest()
    if manifest.chat_template is None:
        return text
    return ChatTemplate(manifest.chat_template, manifest.special_tokens).render([{"role": "user", "content": text}])


def _prefills(workers: Mapping[str, Worker], text: str, repeats: int) -> dict[str, Run]:
    """The median of each figure, for an answer of one token, after a turn to warm up."""
    turns = [
        {name: worker.ask(text=text, max_tokens=1) for name, worker in workers.items()}
        for _ in tqdm(range(repeats + 1), "Prefilling")
    ][1:]
    _check_same_prompt(list(turns[0].values()))
    return {
        name: {key: statistics.median(turn[name][key] for turn in turns) for key in turns[0][name]} for name in workers
    }


def _decodes(
    workers: Mapping[str, Worker], drafters: Sequence[str], prompts: Sequence[BenchPrompt], bundle: lx.Bundle
) -> list[dict[str, Run]]:
    contestants: list[tuple[str, Worker, dict[str, str]]] = [(name, workers[name], {}) for name in STOCK]
    contestants += [(name, workers[OURS], {"drafter": name}) for name in drafters]
    runs = []
    for prompt in tqdm(prompts, "Decoding"):
        text = _rendered(prompt.text, bundle)
        runs.append({name: worker.ask(text=text, max_tokens=128, **options) for name, worker, options in contestants})
        _check_same_prompt(list(runs[-1].values()))
        contestants.append(contestants.pop(0))  # nobody always goes first
    return runs


def _check_same_prompt(runs: Sequence[Run]) -> None:
    if len(counts := {run["prompt_tokens"] for run in runs}) > 1:
        sys.exit(f"The engines saw prompts of different lengths, {counts}, so the comparison would be unfair.")


def _print_decoding(drafters: Sequence[str], prompts: Sequence[BenchPrompt], decodes: Sequence[dict[str, Run]]) -> None:
    def rate(runs: Sequence[dict[str, Run]], name: str, amount: str, per: str) -> float:
        return sum(run[name][amount] for run in runs) / (sum(run[name][per] for run in runs) or float("nan"))

    groups: dict[str, list[dict[str, Run]]] = {}
    for prompt, run in zip(prompts, decodes, strict=True):
        groups.setdefault(prompt.category, []).append(run)
    _print_row("Decode, tokens/s", *STOCK, *drafters, heading=True)
    for category, runs in [*groups.items(), ("**all**", list(decodes))]:
        speeds = {name: rate(runs, name, "decode_tokens", "decode_seconds") for name in (*STOCK, *drafters)}
        best = max(speeds[name] for name in STOCK)
        cells = (f"{v:.1f}" if name in STOCK else f"{v:.1f} ({v / best:.2f}×)" for name, v in speeds.items())
        _print_row(category, *cells)
    passes = (f"{rate(decodes, name, 'decode_tokens', 'passes'):.2f} with {name}" for name in drafters[1:])
    shares = (f"{1 - rate(decodes, name, 'graph_seconds', 'decode_seconds'):.1%} with {name}" for name in drafters)
    print(f"\nTokens per pass: {', '.join(passes)}.\nShare of decoding outside the graphs: {', '.join(shares)}.\n")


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
    _print_row("Lower is better", *STOCK, OURS, "ours over the better stock", heading=True)
    for title, figure in rows.items():
        ratio = figure(OURS) / min(map(figure, STOCK))
        _print_row(title, *(f"{figure(name):,.0f}" for name in (*STOCK, OURS)), f"{ratio:.2f}×")


def _print_row(*cells: str, heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |")
    if heading:
        print("|---" * len(cells) + "|")


if __name__ == "__main__":
    main()
