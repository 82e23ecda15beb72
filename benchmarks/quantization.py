"""Our int8 and int4 beside llama.cpp's types: distance from float, size and speed, as a Markdown table.

Every engine is fed the float model's own greedy answers, so one miss does not spoil the rest.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import litert_executor as lx
from benchmarks.answers import Answer, Logits, float_answers, our_logits
from benchmarks.contestants import SETTINGS, Arena, Contestant, rate, take_turns
from benchmarks.exports import GGUF_TYPES, LLAMA, OURS, OURS_INT4, chosen_prompts, common_arguments, export
from benchmarks.llama_peer import LlamaPeer
from benchmarks.prompts import Requests
from benchmarks.reporting import print_row
from converters.quantize.distance import Distance
from litert_executor.backends.litert.device import create_environment, usable_cores
from litert_executor.executor.npu_executor import PlainExecutor

_CONTEXT = 2048


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--characters", type=int, help="keep only the start of each prompt")
    parser.add_argument("--timed", type=int, default=6, help="how many of the prompts are timed")
    parser.add_argument("--max-tokens", type=int, default=128, help="of a timed answer")
    arguments = parser.parse_args()
    texts = [prompt.text[: arguments.characters] for prompt in chosen_prompts(arguments.prompts, arguments.limit)]
    files = {name: export(name, arguments.model, arguments.folder).bundle for name in (OURS, OURS_INT4, *GGUF_TYPES)}
    answers = float_answers(arguments.model, texts)

    distances = {name: _distances(name, path, answers) for name, path in files.items()}
    maker = Requests(lx.Bundle.open(files[OURS]))
    timed = texts[:: max(len(texts) // arguments.timed, 1)][: arguments.timed]
    requests = [maker.chat(text, 0.0, arguments.max_tokens) for text in timed]
    with Arena(arguments.model, arguments.folder, usable_cores(), _CONTEXT) as arena:
        contestants: dict[str, Contestant] = {}
        for name, path in files.items():
            if name in GGUF_TYPES:
                contestants |= {
                    f"{name}:{key}": arena.start(LLAMA, path, **one) for key, one in SETTINGS[LLAMA].items()
                }
            else:
                ours = arena.start(OURS, path)
                contestants[f"{name}:none"] = dataclasses.replace(ours, options={"drafter": "none"})
                contestants[f"{name} auto"] = ours
        take_turns(contestants, [maker.chat("Name three rivers.", 0.0, 16)], "Warming up")
        runs = take_turns(contestants, requests, "Decoding")

    print(f"{arguments.model}: {sum(len(one.tokens) for one in answers):,} positions; {len(runs)} timed prompts\n")
    print_row("", "Mean KL", "Same top token", "MB", "Tokens/s", 'With "auto"', heading=True)
    for name, path in files.items():
        plain = max(rate(runs, key) for key in contestants if key.startswith(f"{name}:"))
        auto = "" if name in GGUF_TYPES else f"{rate(runs, f'{name} auto'):.1f}"
        divergences = " / ".join(f"{one.divergence:.4f}" for one in distances[name])
        agreements = " / ".join(f"{one.agreement:.1%}" for one in distances[name])
        print_row(name, divergences, agreements, f"{path.stat().st_size / 1e6:,.0f}", f"{plain:.1f}", auto)
    print("\nWhere there are two figures, the second is from plain graphs.")


def _distances(name: str, path: Path, answers: Sequence[Answer]) -> list[Distance]:
    def distance(logits_of: Callable[[Answer], Logits]) -> Distance:
        expected, found = np.concatenate([one.logits for one in answers]), np.concatenate([*map(logits_of, answers)])
        return Distance.between(torch.from_numpy(expected), torch.from_numpy(found))

    if name in GGUF_TYPES:
        (peer := LlamaPeer()).load(str(path), usable_cores(), _CONTEXT, flash_attention=False)
        return [distance(lambda answer: peer.logits(answer.prompt, answer.tokens))]
    found = []
    for kind in (lx.NpuExecutor, PlainExecutor):
        with kind(create_environment(), lx.Bundle.open(path)) as executor:
            found.append(distance(lambda answer: our_logits(executor, answer, executor.widths[-1])))
    return found


if __name__ == "__main__":
    main()
