"""One generation, checked and ready, to be run in any of three ways."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Protocol

from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sequence import TokenSequence


class _Start(Protocol):
    def __call__(self, *, whole: bool) -> Iterator[Piece]: ...


@dataclasses.dataclass(frozen=True)
class Call:
    _start: _Start
    _sequence: TokenSequence

    def result(self) -> Result:
        *_, last = self._start(whole=True)
        assert last.result is not None
        return last.result

    def whole(self) -> Piece:
        """All the text as one piece."""
        return Piece((result := self.result()).text, result)

    def tokens(self) -> list[int]:
        """The prompt, and what has been drawn after it so far, a stop token included."""
        return [*self._sequence.tokens, *self._sequence.ending]

    def pieces(self) -> Generator[Piece, None, None]:
        yield from self._start(whole=False)

    async def async_pieces(self) -> AsyncGenerator[Piece, None]:
        """The passes run in the event loop's threads. Cancelling the task ends them within one."""
        pieces = self.pieces()
        try:
            while piece := await asyncio.to_thread(next, pieces, None):
                yield piece
        finally:
            self._sequence.cancel()
