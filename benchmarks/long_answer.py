"""Whether the host's time a token, and memory, stay flat over an answer of 2,000 tokens. Linux only.

Two models take turns, piece by piece: one makes tokens 1 to 200, and the other 1,801 to 2,000 of the same answer. They
sample, since a greedy answer of this length is one sentence over and over, which drafts too well.
"""

import time
from collections.abc import Iterator

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row, resident_megabytes

_STRETCH, _LENGTH = 200, 2000


class _Answer:
    def __init__(self, llm: lx.Model, drafter: str) -> None:
        self._executor = llm.executor
        self._executor.truncate(0)
        self._pieces: Iterator[lx.Piece] = llm.stream(
            "Tell a long story.", drafter=drafter, max_tokens=_LENGTH + 1, temperature=1.0, seed=0, ignore_eos=True
        )
        next(self._pieces)
        self._prompt_length = self._executor.length

    @property
    def length(self) -> int:
        return self._executor.length - self._prompt_length

    def host_seconds_of_a_piece(self) -> float:
        start = time.perf_counter() - self._executor.graph_seconds
        next(self._pieces)
        return time.perf_counter() - self._executor.graph_seconds - start


def main() -> None:
    arguments = common_arguments(__doc__, prompts=False).parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    print_row("Drafter", "Tokens", "Host ms a token", "Host ms a piece", "Resident MB", heading=True)
    for drafter in ("none", "auto"):
        with lx.load(bundle) as llm:
            late, memory = _Answer(llm, drafter), []
            for length in (_STRETCH, _LENGTH - _STRETCH):
                while late.length < length:
                    late.host_seconds_of_a_piece()
                memory.append(resident_megabytes())
            with lx.load(bundle) as other:
                answers, seconds, pieces = (_Answer(other, drafter), late), [0.0, 0.0], 0
                begins = [answer.length for answer in answers]
                while answers[0].length < _STRETCH and late.length < _LENGTH:
                    seconds = [
                        sum_ + answer.host_seconds_of_a_piece() for sum_, answer in zip(seconds, answers, strict=True)
                    ]
                    pieces += 1
                for answer, begin, spent, size in zip(answers, begins, seconds, memory, strict=True):
                    times = (f"{1e3 * spent / count:.2f}" for count in (answer.length - begin, pieces))
                    print_row(drafter, f"{begin + 1:,} to {answer.length:,}", *times, f"{size:.0f}")


if __name__ == "__main__":
    main()
