"""Decoding speed beside LiteRT-LM, llama.cpp and OpenVINO GenAI, on the CPU, as a Markdown table.

The contestants take turns on every prompt. Each ratio is against the peer's best setting in that column.
"""

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import litert_executor as lx
from benchmarks.contestants import Arena, Contestant, Request, Runs, by_engine, rate, take_turns
from benchmarks.exports import (
    EVERY_LITERT_LM_RECIPE,
    LITERT_LM,
    LITERT_LM_RECIPES,
    LLAMA,
    OPENVINO,
    OURS,
    chosen_prompts,
    common_arguments,
    export,
)
from benchmarks.prompts import Requests
from benchmarks.reporting import print_row
from litert_executor.backends.litert.device import usable_cores
from litert_executor.store.prompt_files import BenchPrompt, first_of_each

_LOOKUPS = list(itertools.product((1, 2, 3), (3, 7)))  # a peer's setting for the length of a match, and the most drafts
_LONG_PROMPT = 1000  # characters, from which a prompt goes into documents


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument(
        "--documents", type=int, metavar="N", help="put other prompts before each long one, to N tokens"
    )
    parser.add_argument("--bundle", type=Path, help="our bundle, in place of the default conversion of --model")
    parser.add_argument("--same-file", action="store_true", help="we run the default export for LiteRT-LM, as it does")
    peers = [LLAMA, OPENVINO]
    parser.add_argument(
        "--peers", nargs="*", choices=[*EVERY_LITERT_LM_RECIPE, *peers], default=[*LITERT_LM_RECIPES, *peers]
    )
    parser.add_argument("--drafters", nargs="*", default=["context", "lookahead", "mtp"], help="beside none and auto")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument(
        "--lookup", type=int, nargs=2, metavar=("MATCH", "DRAFTS"), help="the peers' setting (default: the best of six)"
    )
    arguments = parser.parse_args()
    exported = LITERT_LM if arguments.same_file else OURS
    path = arguments.bundle or export(exported, arguments.model, arguments.folder, context=arguments.context).bundle
    maker = Requests(bundle := lx.Bundle.open(path))
    prompts = chosen_prompts(arguments.prompts, None if arguments.documents else arguments.limit)
    if arguments.documents:
        prompts = _documents(prompts, maker, arguments.documents, arguments.limit)
    requests = [maker.chat(prompt.text, arguments.temperature, arguments.max_tokens) for prompt in prompts]

    with Arena(arguments.model, arguments.folder, arguments.threads, arguments.context) as arena:
        contestants = arena.peers(arguments.peers)
        if OPENVINO in arguments.peers and not arguments.documents:  # with a long text, it is the slower one
            contestants[f"{OPENVINO}, SDPA"] = arena.start(OPENVINO, ATTENTION_BACKEND="SDPA")
        ours = arena.start(OURS, path)
        for name in ("none", *arguments.drafters, "auto"):
            if name != "mtp" or bundle.has_head:
                # Other drafters would time the widths for "auto", which must find their costs by itself.
                own = arena.start(OURS, path) if name == "auto" and arguments.drafters else ours
                contestants[name] = dataclasses.replace(own, options={"drafter": name})
        take_turns(contestants, [maker.chat("Name three rivers.", 0.0, 24)], "Warming up")
        samples = requests[:1] if arguments.documents else requests[:: max(len(requests) // 4, 1)]
        contestants = _with_lookup(arena, contestants, samples, arguments.lookup) | contestants
        runs = take_turns(contestants, requests, "Decoding")
    if not arguments.temperature:
        _check_exports(runs)

    print(
        f"{arguments.model}, {arguments.threads} threads, temperature {arguments.temperature:g}, {len(runs)} prompts\n"
    )
    _print(contestants, prompts, runs)


def _documents(prompts: Sequence[BenchPrompt], maker: Requests, count: int, limit: int | None) -> list[BenchPrompt]:
    long = [prompt for prompt in prompts if len(prompt.text) >= _LONG_PROMPT]
    texts = [prompt.text for prompt in long]
    return [
        dataclasses.replace(one, text=maker.document([*texts[long.index(one) :], *texts[: long.index(one)]], count))
        for one in (long if limit is None else first_of_each(long, limit))
    ]


def _with_lookup(
    arena: Arena, plain: Mapping[str, Contestant], requests: Sequence[Request], given: Sequence[int] | None
) -> dict[str, Contestant]:
    """The peers that have prompt lookup, with the `given` setting, or the fastest on these requests."""
    able = {name: one for name, one in plain.items() if one.engine == LLAMA}
    if OPENVINO in plain:
        able[OPENVINO] = arena.start(OPENVINO, prompt_lookup=True)
    found: dict[str, Contestant] = {}
    for engine, names in by_engine(able).items():
        tried = {str(one): dataclasses.replace(able[names[0]], options={"lookup": one}) for one in _LOOKUPS}
        runs = [] if given else take_turns(tried, requests, f"Tuning {engine}")
        best = given or max(_LOOKUPS, key=lambda lookup: rate(runs, str(lookup)))
        print(f"{engine}'s lookup has the match length {best[0]} and up to {best[1]} drafts.")
        found |= {f"{name}, lookup": dataclasses.replace(able[name], options={"lookup": best}) for name in names}
    return found


def _check_exports(runs: Runs) -> None:
    for peer in runs[0].keys() & {LLAMA, OPENVINO}:
        if (agreed := sum(run[peer]["first_token"] == run["none"]["first_token"] for run in runs)) < len(runs) / 2:
            sys.exit(f"{peer} begins only {agreed} of {len(runs)} answers as we do, so its export must be wrong.")


def _print(contestants: Mapping[str, Contestant], prompts: Sequence[BenchPrompt], runs: Runs) -> None:
    groups: dict[str, list[Any]] = {}
    for prompt, run in zip(prompts, runs, strict=True):
        groups.setdefault(prompt.category, []).append(run)
    groups["**all**"] = list(runs)
    print_row("Tokens/s", *groups, "Tokens per pass", "Outside the graphs", heading=True)
    for name, one in sorted(contestants.items(), key=lambda item: (item[1].engine == OURS, item[0])):
        passes = f"{rate(runs, name, per='passes'):.2f}" if "passes" in runs[0][name] else ""
        host = f"{1 - rate(runs, name, 'graph_seconds'):.1%}" if one.engine == OURS else ""
        print_row(name, *(f"{rate(group, name):.1f}" for group in groups.values()), passes, host)
    for rival, names in (by_engine(contestants) | {OURS: ["none"]}).items():
        for own in ["auto"] if rival == OURS else ["none", "auto"]:
            ratios = (
                f"{rate(group, own) / max(rate(group, name) for name in names):.2f}×" for group in groups.values()
            )
            print_row(f"**{own} over {'none' if rival == OURS else rival}**", *ratios, "", "")


if __name__ == "__main__":
    main()
