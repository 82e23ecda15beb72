"""The time to the first token after 1,500 tokens of history, and the speed of structured output beside free text."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row

_REPEATS = 5
_HISTORY = 1500
_QUESTION = "And what did the pilot do then?"
_TURN = "On day {} the old ferry crossed the river twice, and the pilot wrote down the height of the water each time."
_NOTES = [
    "Maria Lopez, 34, is a nurse in Seville. Her email is maria@example.com, and she does not own a car.",
    "Tom Baker is a 58-year-old baker from Leeds who drives a van. Write to tom@example.org.",
    "Yuki Sato (yuki@example.net) teaches in Osaka, is 41, and has a small car.",
    "From Lagos comes Ade Bello, an engineer of 27 without a car: ade@example.com.",
]
_FIELDS: dict[str, Any] = {
    **{name: {"type": "string", "maxLength": 40} for name in ("full_name", "occupation", "home_city", "email_address")},
    "age_in_years": {"type": "integer", "minimum": 0, "maximum": 130},
    "owns_a_car": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


def main() -> None:
    arguments = common_arguments(__doc__, prompts=False).parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    with tempfile.TemporaryDirectory() as folder:
        _first_tokens(bundle, Path(folder) / "saved")
    _structure(bundle)


def _first_tokens(bundle: Path, saved: Path) -> None:
    times: dict[str, list[float]] = {}

    def timed(case: str, conversation: Callable[[], lx.Conversation]) -> lx.Conversation:
        start = time.perf_counter()
        (chat := conversation()).send(_QUESTION, max_tokens=1)
        times.setdefault(case, []).append(time.perf_counter() - start)
        chat.rewind()
        return chat

    with lx.load(bundle) as llm:
        chat, length = llm.conversation("Keep a log."), 0
        while length < _HISTORY:
            result = chat.send(_TURN.format(len(chat.messages) // 2), max_tokens=24)
            length = len(result.prompt_tokens) + len(result.tokens)
        chat.save(saved)
        history = chat.messages
    for _ in range(_REPEATS):
        with lx.load(bundle) as llm:
            timed("From cold", lambda: llm.conversation(messages=history))
        with lx.load(bundle) as llm:
            timed("Restored into a model just loaded, reading the file included", lambda: llm.restore(saved)).close()
            chat = llm.restore(saved)
            chat.send("Go on.", max_tokens=24)
            timed("The next turn", lambda: chat)  # noqa: B023 - called at once
            chat.send("And then?", max_tokens=24)
            llm.conversation("Be brief.").send("Hello.", max_tokens=8)
            timed("The next turn, after another conversation's", lambda: chat)  # noqa: B023

    print(f"{length:,} tokens of history, saved in {saved.stat().st_size / 1e6:.0f} MB\n")
    print_row("First token", "ms", "Sooner than from cold", heading=True)
    for case, seconds in times.items():
        middle = statistics.median(seconds)
        print_row(case, f"{1e3 * middle:,.0f}", f"{statistics.median(times['From cold']) / middle:.1f}×")


def _structure(bundle: Path) -> None:
    cases: dict[str, dict[str, Any]] = {
        "Free text, none": {"drafter": "none"},
        "Free text, auto": {},
        "Schema, none": {"drafter": "none", "json_schema": _SCHEMA},
        "Schema, auto": {"json_schema": _SCHEMA},
    }
    stats: dict[str, list[lx.Stats]] = {case: [] for case in cases}
    with lx.load(bundle) as llm:
        for note in _NOTES * _REPEATS:
            for case, options in cases.items():
                prompt = f"{note}\n\nGive this person's details as JSON."
                stats[case].append(llm.generate(prompt, isolated=True, max_tokens=128, **options).stats)
    print()
    print_row("Decoding", "Tokens/s", "Tokens per pass", heading=True)
    for case, (_, *warm) in stats.items():
        tokens = sum(one.decode_tokens for one in warm)
        seconds, passes = sum(one.decode_seconds for one in warm), sum(one.decode_passes for one in warm)
        print_row(case, f"{tokens / seconds:.0f}", f"{tokens / passes:.2f}")


if __name__ == "__main__":
    main()
