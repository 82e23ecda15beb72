"""Decoding speed beside stock LiteRT-LM and llama.cpp, on the CPU, as a Markdown table.

The contestants take turns on every prompt. Each ratio is against whichever of a peer's settings did best in that row.
"""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import CONTEXT, EVERY_STOCK, LLAMA, OURS, STOCK, chosen_prompts, common_arguments, export
from benchmarks.reporting import check_same_prompt, print_row, rendered
from benchmarks.worker import Worker
from litert_executor.cli.prompt_files import BenchPrompt
from litert_executor.runtime.device import usable_cores
from litert_executor.text.tokenizer import JsonTokenizer

Runs = Sequence[Mapping[str, Mapping[str, float]]]  # for each prompt, by contestant
_LOOKUPS = list(itertools.product((1, 2, 3), (3, 7)))  # the shortest match that counts, and the most drafts
_FIXED = "auto, width 4"


@dataclasses.dataclass(frozen=True)
class _Contestant:
    engine: str  # "stock", LLAMA or OURS
    worker: Worker
    options: dict[str, Any]


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--bundle", type=Path, help="our bundle, in place of the default conversion of --model")
    parser.add_argument("--peers", nargs="*", choices=[*EVERY_STOCK, LLAMA], default=[*STOCK, LLAMA])
    parser.add_argument("--drafters", nargs="*", default=["context", "lookahead", "mtp", _FIXED], help="beside auto")
    parser.add_argument("--plot", type=Path, help="also draw the overall speeds there")
    arguments = parser.parse_args()
    prompts = chosen_prompts(arguments.prompts, arguments.limit)
    bundle = lx.Bundle.open(arguments.bundle or export(OURS, arguments.model, arguments.folder).bundle)
    files = {name: export(name, arguments.model, arguments.folder).bundle for name in arguments.peers}
    requests = _requests(prompts, bundle, arguments.temperature)

    with contextlib.ExitStack() as stack:

        def start(kind: str, path: Path, **settings: Any) -> Worker:
            return stack.enter_context(Worker(kind, path, threads=arguments.threads, context=CONTEXT, **settings))

        contestants = {
            name: _Contestant("stock", start("stock", files[name]), {}) for name in EVERY_STOCK if name in files
        }
        if LLAMA in files:
            workers = {
                name: start(LLAMA, files[LLAMA], flash_attention=name != LLAMA)
                for name in (LLAMA, f"{LLAMA}, flash attention")
            }
            print(f"{LLAMA} is built for {workers[LLAMA].start_up['features']}")
            lookup = _best_lookup(workers[LLAMA], requests)
            for name, worker in workers.items():
                contestants[name] = _Contestant(LLAMA, worker, {})
                contestants[f"{name}, lookup"] = _Contestant(LLAMA, worker, {"lookup": lookup})
        ours = start(OURS, bundle.path)
        for name in ("none", *arguments.drafters, "auto"):
            if name != "mtp" or bundle.manifest().mtp_tokens:
                options = {"drafter": "auto", "width": 4} if name == _FIXED else {"drafter": name}
                # The others would time every width for "auto", which must find their costs by itself.
                contestants[name] = _Contestant(OURS, start(OURS, bundle.path) if name == "auto" else ours, options)
        runs = _take_turns(contestants, requests)

    title = f"{arguments.model}, {arguments.threads} CPU threads, temperature {arguments.temperature:g}"
    print(f"{title}, {len(prompts)} prompts\n")
    _print(contestants, prompts, runs)
    if arguments.plot:
        _plot(contestants, runs, title, arguments.plot)


def _requests(prompts: Sequence[BenchPrompt], bundle: lx.Bundle, temperature: float) -> list[dict[str, Any]]:
    tokenizer, texts = JsonTokenizer(bundle.tokenizer_json()), [rendered(prompt.text, bundle) for prompt in prompts]
    common = {"max_tokens": 128, "temperature": temperature, "stop_tokens": sorted(bundle.stop_tokens())}
    return [common | {"text": text, "tokens": tokenizer.encode(text, add_start=True)} for text in texts]


def _best_lookup(worker: Worker, requests: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    worker.ask(**requests[0], lookup=_LOOKUPS[-1])  # to warm up
    runs = [
        {str(lookup): worker.ask(**request, lookup=lookup) for lookup in _LOOKUPS}
        for request in tqdm(requests[:: max(len(requests) // 6, 1)], f"Tuning {LLAMA}")
    ]
    shortest, drafts = max(_LOOKUPS, key=lambda lookup: _rate(runs, str(lookup)))
    print(f"{LLAMA}'s best prompt lookup drafts up to {drafts} after a match of {shortest} or more.")
    return shortest, drafts


def _take_turns(contestants: Mapping[str, _Contestant], requests: Sequence[Mapping[str, Any]]) -> Runs:
    order, runs = list(contestants.items()), []
    for request in tqdm([{**requests[0], "max_tokens": 24}, *requests], "Decoding"):  # the first warms up
        runs.append({name: one.worker.ask(**request, **one.options) for name, one in order})
        check_same_prompt(runs[-1].values())
        order.append(order.pop(0))  # nobody always goes first
    if LLAMA in contestants and not requests[0]["temperature"]:
        agreed = sum(run[LLAMA]["first_token"] == run["none"]["first_token"] for run in runs)
        if agreed < len(runs) / 2:
            sys.exit(f"{LLAMA} begins only {agreed} of {len(runs)} answers as we do, so its export must be wrong.")
    return runs[1:]


def _rate(runs: Runs, name: str, amount: str = "decode_tokens", per: str = "decode_seconds") -> float:
    return sum(run[name][amount] for run in runs) / (sum(run[name][per] for run in runs) or float("nan"))


def _print(contestants: Mapping[str, _Contestant], prompts: Sequence[BenchPrompt], runs: Runs) -> None:
    groups: dict[str, list[Any]] = {}
    for prompt, run in zip(prompts, runs, strict=True):
        groups.setdefault(prompt.category, []).append(run)
    groups["**all**"] = list(runs)
    print_row("Tokens/s", *groups, "Tokens per pass", "Outside the graphs", heading=True)
    for name, one in contestants.items():
        passes = "" if one.engine == "stock" else f"{_rate(runs, name, per='passes'):.2f}"
        host = f"{1 - _rate(runs, name, 'graph_seconds'):.1%}" if one.engine == OURS else ""
        print_row(name, *(f"{_rate(group, name):.1f}" for group in groups.values()), passes, host)
    rivals = {peer: [name for name, one in contestants.items() if one.engine == peer] for peer in ("stock", LLAMA)}
    for rival, names in (rivals | {"none": ["none"]}).items():
        if names:
            ratios = (_rate(group, "auto") / max(_rate(group, name) for name in names) for group in groups.values())
            print_row(f"**auto over {rival}**", *(f"{ratio:.2f}×" for ratio in ratios), "", "")


def _plot(contestants: Mapping[str, _Contestant], runs: Runs, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {"stock": "LiteRT-LM", LLAMA: LLAMA, OURS: "litert-executor"}
    bars: dict[str, tuple[float, str]] = {}
    for engine, label in labels.items():
        speeds = {name: _rate(runs, name) for name, one in contestants.items() if one.engine == engine}
        if engine == OURS:
            bars |= {f"{label}, no drafts": (speeds["none"], "#9cc3e6"), label: (speeds["auto"], "#1f6fb5")}
        elif speeds:
            bars[f"{label}, best of {len(speeds)} settings" if len(speeds) > 1 else label] = (
                max(speeds.values()),
                "#a0a0a0",
            )
    figure = Figure(figsize=(7.5, 2.3), layout="constrained")
    axes = figure.subplots()
    lengths, colours = zip(*bars.values(), strict=True)
    axes.bar_label(axes.barh(list(bars), lengths, color=colours), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokens per second")
    axes.set_title(title.split("/")[-1], fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
