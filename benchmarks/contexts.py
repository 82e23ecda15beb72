"""Plain decoding, prefill and memory against the length of the text, on the CPU, as Markdown tables and a chart.

The engines take turns. A peer's figure is that of whichever of its settings did best there.
"""

import argparse
import concurrent.futures
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import litert_executor as lx
from benchmarks.contestants import SETTINGS, Arena, Contestant, Runs, by_engine, rate, take_turns
from benchmarks.exports import EVERY_LITERT_LM_RECIPE, LITERT_LM, LLAMA, OPENVINO, OURS, TUNED, common_arguments, export
from benchmarks.prompts import Requests
from benchmarks.reporting import print_row
from litert_executor.backends.litert.device import usable_cores
from litert_executor.bundle import conformance, contract
from litert_executor.graph import outline

Figures = dict[str, dict[str, float]]  # by number of tokens, and then by engine
_CONTEXT, _SHORTER_CONTEXT = 8192, 4352  # the peers take memory for their whole context, so they get what is needed
_ROUNDS, _TOKENS = 5, 12  # of decoding at each length
_STREAMED_BYTES = 256 << 20  # a thread; far more than any CPU cache
_LIMIT = "limit"


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--threads", type=int, default=usable_cores())
    peers = [LLAMA, OPENVINO]
    parser.add_argument("--peers", nargs="*", choices=[*EVERY_LITERT_LM_RECIPE, *peers], default=[TUNED, *peers])
    parser.add_argument("--plot", type=Path, help="draw the decoding of every model that has been measured there")
    arguments = parser.parse_args()
    bundle = lx.Bundle.open(export(OURS, arguments.model, arguments.folder, context=_CONTEXT).bundle)
    decoding, prefill, memory = _measure(arguments, bundle)

    print(f"{arguments.model}, {arguments.threads} threads\n")
    _print("Plain decoding, tokens/s", decoding, ".1f", max, LLAMA)
    _print("Prefill, tokens/s", prefill, ",.0f", max)
    _print("Peak memory, MB", memory, ",.0f", min, LLAMA)
    (arguments.folder / f"{Path(arguments.model).name}.decoding.json").write_text(json.dumps(decoding))
    if arguments.plot:
        _plot(arguments.folder, arguments.plot)


def _measure(arguments: argparse.Namespace, bundle: lx.Bundle) -> tuple[Figures, Figures, Figures]:
    maker, decoding, prefill = Requests(bundle), dict[str, dict[str, float]](), dict[str, dict[str, float]]()

    bandwidths: dict[int, float] = {}

    def with_ours(arena: Arena, peers: dict[str, Contestant]) -> dict[str, Contestant]:
        found = peers | {OURS: Contestant(OURS, arena.start(OURS, bundle.path).worker, {"drafter": "none"})}
        take_turns(found, [maker.filler(300, 2, "First")], "Warming up")
        return found

    def decode(everyone: Mapping[str, Contestant], length: int) -> Runs:
        """LiteRT-LM keeps no prompt from one call to the next, and pays for its whole context at any length."""
        engines = {name: one for name, one in everyone.items() if one.engine != LITERT_LM}
        runs = take_turns(engines, [maker.filler(length, _TOKENS + 1, "Log")] * _ROUNDS, f"Decoding at {length}")
        decoding[f"{length:,}"] = _best(engines, runs, lambda run: run["decode_tokens"] / run["decode_seconds"], max)
        bandwidths[length] = _bandwidth(arguments.threads)
        return runs

    with Arena(arguments.model, arguments.folder, arguments.threads, _SHORTER_CONTEXT) as arena:
        everyone = with_ours(arena, arena.peers(arguments.peers))
        for length, openings in ((700, ["One", "Two", "Three"]), (4000, ["Log"])):
            runs = take_turns(everyone, [maker.filler(length, 1, one) for one in openings], f"Prefilling {length}")
            prefill[f"{length:,}"] = _best(
                everyone, runs, lambda run: run["prompt_tokens"] / run["prefill_seconds"], max
            )
        decoded = decode(everyone, 4200)
        last = {**runs[-1], **decoded[-1]}
        memory = {"4,200": _best(everyone, [last], lambda run: run["peak_bytes"] / 1e6, min)}
        for length in (2200, 450):
            decode(everyone, length)
    with Arena(arguments.model, arguments.folder, arguments.threads, _CONTEXT) as arena:
        # The peers take minutes to prefill this, so only llama.cpp goes on, with its best setting at 4,200 tokens.
        names = sorted(by_engine(everyone).get(LLAMA, []), key=lambda name: rate(decoded, name))[-1:]
        decode(with_ours(arena, {name: arena.start(LLAMA, **SETTINGS[LLAMA][name]) for name in names}), 8000)
    for length in bandwidths:  # the neighbours on a shared machine only ever take some away
        decoding[f"{length:,}"][_LIMIT] = max(bandwidths.values()) / _bytes_read(bundle, length)
    return {f"{length:,}": decoding[f"{length:,}"] for length in sorted(bandwidths)}, prefill, memory


def _best(contestants: Mapping[str, Contestant], runs: Runs, figure: Callable[[Any], float], pick: Any) -> Any:
    """By engine: the median over the runs, in its best setting."""
    return {
        engine: pick(statistics.median(figure(run[name]) for run in runs) for name in names)
        for engine, names in by_engine(contestants).items()
    }


def _bandwidth(threads: int) -> float:
    """Bytes a second, with every thread reading its own array: the best of several tries."""
    arrays, seconds = [np.ones(_STREAMED_BYTES // 4, np.float32) for _ in range(threads)], []
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            seconds.append(time.perf_counter() - start)
    return threads * _STREAMED_BYTES / min(seconds)


def _bytes_read(bundle: lx.Bundle, length: int) -> int:
    """By a pass: the int8 weights, and a float16 cache."""
    decode = conformance.largest_decode(outline.signature_ports(bundle, contract.MAIN))
    assert decode
    a_token = sum(np.prod(port.shape) for name, port in decode.outputs.items() if contract.cache_of_slice(name))
    return outline.constant_bytes(bundle, contract.MAIN) + 2 * int(a_token) * length


def _print(title: str, figures: Figures, form: str, pick: Any, rival: str | None = None) -> None:
    """Without a `rival`, ours is held against the best peer."""
    columns = list(figures.values())
    print_row(title, *figures, heading=True)
    for engine in columns[0]:
        print_row(engine, *(format(column[engine], form) if engine in column else "" for column in columns))
    if rivals := [engine for engine in columns[0] if engine not in (OURS, _LIMIT) and rival in (None, engine)]:
        ratios = (column[OURS] / pick(column[engine] for engine in rivals) for column in columns)
        print_row(f"**ours over {rival or 'the best peer'}**", *(f"{ratio:.2f}×" for ratio in ratios))
    print()


def _plot(folder: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    models = {file.name.removesuffix(".decoding.json"): json.loads(file.read_text()) for file in folder.glob("*.json")}
    styles = {OURS: ("litert-executor", "o-", "#1f6fb5"), _LIMIT: ("limit of memory bandwidth", ":", "black")}
    styles |= {LLAMA: (LLAMA, "s-", "#d9822b"), OPENVINO: ("OpenVINO GenAI", "^-", "#909090")}
    figure = Figure(figsize=(3.2 * len(models), 3.2), layout="constrained")
    for index, (model, figures) in enumerate(sorted(models.items(), key=lambda item: -item[1]["450"][OURS])):
        axes = figure.add_subplot(1, len(models), index + 1, title=model, xlabel="cached tokens")
        for engine in figures["450"]:
            label, style, colour = styles[engine]
            points = {int(length.replace(",", "")): one[engine] for length, one in figures.items() if engine in one}
            axes.plot(list(points), list(points.values()), style, color=colour, label=label)
        axes.set_ylim(0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("tokens/s, without drafts")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
