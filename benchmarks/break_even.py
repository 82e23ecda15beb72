"""What "auto" costs where drafts cannot pay: against "none", at a high temperature.

A shared machine's speed moves by more than that between two answers. So two models take turns within each answer.
"""

import itertools

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export
from benchmarks.reporting import print_row

_TURN = 8  # pieces


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--temperature", type=float, default=1.5)
    arguments = parser.parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    models = {drafter: lx.load(bundle) for drafter in ("none", "auto")}
    stats: dict[str, dict[str, list[lx.Stats]]] = {}
    for seed, prompt in enumerate(tqdm(chosen_prompts(arguments.prompts, arguments.limit), "Decoding")):
        streams = {
            drafter: llm.stream(
                prompt.text,
                drafter=drafter,
                temperature=arguments.temperature,
                seed=seed,
                isolated=True,
                max_tokens=128,
            )
            for drafter, llm in models.items()
        }
        while streams:
            for drafter, stream in list(streams.items()):
                *_, last = itertools.islice(stream, _TURN)
                if last.result:
                    del streams[drafter]
                    for category in (prompt.category, "**all**"):
                        stats.setdefault(category, {}).setdefault(drafter, []).append(last.result.stats)

    print_row("Category", "none, tokens/s", "auto, tokens/s", "auto over none", heading=True)
    for category in sorted(stats, key=lambda name: name == "**all**"):
        plain, auto = (
            sum(one.decode_tokens for one in runs) / sum(one.decode_seconds for one in runs)
            for runs in map(stats[category].__getitem__, models)
        )
        print_row(category, f"{plain:.1f}", f"{auto:.1f}", f"{auto / plain:.3f}×")


if __name__ == "__main__":
    main()
