"""What a model's users feel of each other: the event loop's stalls, a stream's pauses, and 200 conversations' memory.

Linux only.
"""

import asyncio
import itertools
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row, resident_megabytes

_PROMPT_TOKENS, _REPEATS, _TICK = 2000, 5, 0.001
_CONVERSATIONS, _LIMIT_MB = 200, 100
_SENTENCE = "On day {} the old ferry crossed the river twice, and the pilot wrote down the height of the water. "


def main() -> None:
    arguments = common_arguments(__doc__, prompts=False).parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    with lx.load(bundle) as llm:
        asyncio.run(_long_prompt(llm))
    _many_conversations(bundle)


async def _long_prompt(llm: lx.Model) -> None:
    texts = itertools.accumulate(map(_SENTENCE.format, itertools.count()))
    prompt = next(text for text in texts if len(llm.tokenize(text)) >= _PROMPT_TOKENS)
    passes, rows = -(-len(llm.tokenize(prompt)) // llm.executor.prefill_lengths[-1]), list[list[float]]()
    for _ in range(_REPEATS):
        llm.executor.truncate(0)
        start = time.perf_counter()
        pieces = llm.astream(prompt, max_tokens=16)
        call, reading = time.perf_counter() - start, asyncio.ensure_future(_result(pieces))
        stalls = [0.0]
        while not reading.done():
            start = time.perf_counter()
            await asyncio.sleep(_TICK)
            stalls.append(time.perf_counter() - start - _TICK)
        rows.append([reading.result().stats.prefill_seconds / passes, call, max(stalls), await _pause(llm, prompt)])
    print_row(f"With a prompt of {len(llm.tokenize(prompt)):,} tokens, in ms", "Median", "Most", heading=True)
    titles = "A prefill pass", "The call of `astream`", "The loop's longest stall after it", "Another stream's pause"
    for title, seconds in zip(titles, zip(*rows, strict=True), strict=True):
        print_row(title, f"{1e3 * statistics.median(seconds):,.1f}", f"{1e3 * max(seconds):,.1f}")


async def _result(pieces: AsyncIterator[lx.Piece]) -> lx.Result:
    *_, last = [piece async for piece in pieces]
    assert last.result
    return last.result


async def _pause(llm: lx.Model, prompt: str) -> float:
    """The longest time between two pieces of a stream, while the prompt is prefilled."""
    llm.executor.truncate(0)
    other, times = None, []
    async for _ in llm.astream("Tell a long story.", max_tokens=None, ignore_eos=True):
        times.append(time.perf_counter())
        other = other or asyncio.ensure_future(_result(llm.astream(prompt, max_tokens=1)))
        if other.done():
            break
    assert other
    await other
    return max(after - before for before, after in itertools.pairwise(times))


def _many_conversations(bundle: Path) -> None:
    with lx.load(bundle, prefix_cache_mb=_LIMIT_MB) as llm:
        llm.conversation().send(_SENTENCE * 4, max_tokens=8)  # what any use takes
        before, most, results = resident_megabytes("RssAnon"), 0.0, []
        chats = [llm.conversation("Be brief.") for _ in range(_CONVERSATIONS)]
        for turn in (_SENTENCE, "And on day {}?"):
            for number, chat in enumerate(chats):
                results.append(chat.send(turn.format(number), max_tokens=4))
                most = max(most, resident_megabytes("RssAnon") - before)
        for chat in chats:
            chat.close()
        left = resident_megabytes("RssAnon") - before
    with lx.load(bundle) as llm:
        right = sum(llm.generate(one.prompt_tokens, max_tokens=4).tokens == one.tokens for one in results)
    print()
    print_row(f"{_CONVERSATIONS} conversations of two turns, with a limit of {_LIMIT_MB} MB", "", heading=True)
    print_row("Most memory that they add, MB", f"{most:.0f}")
    print_row("Left after they are closed, MB", f"{left:.0f}")
    print_row("Answers that equal those of a model with no conversations", f"{right} of {len(results)}")


if __name__ == "__main__":
    main()
