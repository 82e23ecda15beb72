"""Resident memory over 2,000 requests of every kind, and over 100 loads and closes. Linux only."""

import random
from collections.abc import Callable
from pathlib import Path

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row, resident_megabytes
from litert_executor.speculation.registry import BUILT_IN

_REQUESTS, _LOADS = 2000, 100


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    with lx.load(bundle, threads=arguments.threads) as llm:
        _watch("requests", _REQUESTS, lambda number: _request(llm, number))
    _watch("loads", _LOADS, lambda number: _load(bundle, arguments.threads))


def _request(llm: lx.Model, number: int) -> None:
    rng = random.Random(number)
    text, drafter = str(rng.randrange(100)), rng.choice([name for name in BUILT_IN if name != "none"])
    match number % 5:
        case 0:
            llm.generate(text, raw=True, max_tokens=3, drafter=drafter, temperature=1.0, logprobs=2)
        case 1:
            next(llm.stream(text, raw=True, drafter=drafter))  # and abandons it
        case 2:
            llm.generate(text, raw=True, max_tokens=3, regex=f"[a-z]+{number}")
        case 3:
            llm.score(f"{text} apples")
        case _:
            chat = llm.conversation("Be brief.")
            chat.send(text, max_tokens=2)
            chat.fork().rewind()


def _load(bundle: Path, threads: int | None) -> None:
    with lx.load(bundle, threads=threads) as llm:
        llm.generate([5], max_tokens=3)


def _watch(what: str, count: int, step: Callable[[int], None]) -> None:
    marks = {}
    for number in range(1, count + 1):
        step(number)
        if number % (count // 10) == 0:
            marks[number] = resident_megabytes(), resident_megabytes("RssAnon")
    print_row(f"After this many {what}", *(f"{number:,}" for number in marks), heading=True)
    for title, *figures in zip(("Resident MB", "Without mapped files"), *marks.values(), strict=True):
        print_row(title, *(f"{megabytes:.0f}" for megabytes in figures))
    print()


if __name__ == "__main__":
    main()
