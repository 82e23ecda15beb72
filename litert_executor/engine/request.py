"""One call's state, from its prompt to its result."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.engine.results import Piece, Result
from litert_executor.engine.sequence import TokenSequence
from litert_executor.engine.session import Session
from litert_executor.engine.stats import Meter
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation.acceptance import accept
from litert_executor.speculation.speculator import Speculator


class Request:
    """The engine advances it, and a reader takes its `pieces`. It never touches the cache itself."""

    def __init__(
        self,
        executor: Executor,
        sequence: TokenSequence,
        sampler: Sampler,
        speculator: Speculator,
        session: Session | None,
        schema_class: Any,
    ) -> None:
        self.sequence, self.sampler, self._speculator, self._schema_class = sequence, sampler, speculator, schema_class
        self.session, self._owns_session = session or Session(), session is None
        self._executor = executor
        self.meter = Meter(executor.accelerator, lambda: executor.graph_seconds)
        self.pieces: collections.deque[Piece] = collections.deque()  # that the reader has yet to take
        self.on_piece: Callable[[], object] | None = None
        self.is_streamed = False  # otherwise all its text comes as one piece
        self.is_repeatable = False  # whether it may reuse only entries that a fresh prefill would round alike
        self.is_prefilling = True  # until its first token is drawn
        self.has_lost_entries = False  # whether it has had to be prefilled again
        self.is_finished = False
        self.cached: int | None = None  # how many of its tokens were cached after its last pass
        self.prompt_length = len(sequence.tokens)
        self._given: list[Piece] = []
        self._calls: list[dict[str, Any]] = []  # that have been checked

    @property
    def needed(self) -> int:
        """How many of its tokens must be cached before it can draw. The last one drawn is the root of the next tree."""
        return len(self.sequence.tokens) - (not self.is_prefilling)

    @property
    def pieces_given(self) -> int:
        return len(self._given)

    def goes_on(self) -> bool:
        """Whether it wants another pass. The first time that it does not, it gives its last piece."""
        if not self.sequence.goes_on() and not self.is_finished:
            self._finish()
        return not self.is_finished

    def prefilled(self, logits: NDArray[np.float32] | None) -> None:
        """Follows each chunk. The prompt's last one has logits, from which the first token is drawn."""
        stage, self.has_lost_entries = "prefill" if self.is_prefilling else "buffers", not self.is_prefilling
        if self.is_prefilling and logits is not None:
            prompt, self.is_prefilling = list(self.sequence.tokens), False
            self.sequence.extend([self.sampler.draw(logits, len(prompt))], is_complete=self.sampler.is_complete)
            self._speculator.start(prompt)
        self.meter.lap(stage)
        self._give_text()

    def propose(self) -> tuple[DraftTree, int]:
        depth = min(self.sequence.room - 1, self._executor.max_depth)
        proposal = self._speculator.propose(self.sequence.tokens, depth=depth)
        self.meter.lap("draft", in_graphs="draft_graphs")
        return proposal

    def accept(self, tree: DraftTree, width: int, scores: Scores) -> list[int]:
        """Draws tokens from a pass, and returns the rows to commit."""
        self._speculator.pricing.record(len(tree), width, self.meter.lap("buffers", in_graphs="graphs"))
        path, tokens = accept(tree, scores, self.sampler, len(self.sequence.tokens))
        self.meter.lap("accept")
        drafters = [tree.sources[row][0] for row in path[1:]]
        path = path[: self.sequence.extend(tokens, drafters, is_complete=self.sampler.is_complete)]
        self.meter.count_pass(tree, width, path)
        self.meter.lap("text")
        return path

    def observe(self, tree: DraftTree, scores: Scores, path: list[int]) -> None:
        self.meter.lap("commit")
        self._speculator.observe(tree, scores, path)
        if self.sequence.finish_reason:
            self._speculator.finish(self.sequence.tokens, self.prompt_length)
        self.meter.lap("draft")
        self._give_text()

    def abandon(self) -> None:
        """Its reader has left. Any thread may call it."""
        if not self.is_finished:
            self.sequence.cancel()
            self._release_session()

    def _check_new_calls(self) -> None:
        """No reader is told that a call is whole before it is known to fit its tool."""
        if self.sampler.guide:
            self._calls += map(self.sampler.guide.checked_call, self.sequence.parser.calls[len(self._calls) :])

    def _give_text(self) -> None:
        self._check_new_calls()
        if self.is_streamed and not self.sequence.finish_reason and (piece := self.sequence.take_piece()).text:
            self._given.append(piece)
            self._give(piece)

    def _give(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if self.on_piece:
            self.on_piece()

    def _finish(self) -> None:
        sequence, last = self.sequence, self.sequence.take_piece()
        assert sequence.finish_reason
        prompt, answer = sequence.tokens[: self.prompt_length], sequence.tokens[self.prompt_length :]
        pieces, logprobs = [*self._given, last], self.sampler.logprobs
        text = "".join(piece.text for piece in pieces)
        content = "".join(piece.content for piece in pieces)
        self._check_new_calls()
        result = Result(
            text,
            answer,
            prompt,
            sequence.finish_reason,
            self.meter.stats(),
            logprobs and logprobs[: len(answer)],
            self._calls or sequence.answer_as_calls(text),
            "".join(piece.reasoning for piece in pieces),
            content,
            self._parsed(content),
        )
        self._release_session()
        self.is_finished = True
        self._give(dataclasses.replace(last, result=result))

    def _parsed(self, content: str) -> Any:
        """The answer as an instance of its class, or else the error that says why it is none."""
        if not self._schema_class or self.sequence.parser.calls:
            return None
        name, reason = self._schema_class.__name__, self.sequence.finish_reason
        length = len(self.sequence.tokens)
        if reason == "length":
            return OptionError(
                f"The answer is no whole {name}: max_tokens={length - self.prompt_length} cut it short. "
                "Raise that limit, or leave it out.",
                option="max_tokens",
            )
        if reason == "context":
            return ContextFullError(
                f"The answer is no whole {name}: the context of {length - 1:,} tokens was full before its end. "
                "Shorten the prompt, or load the model with a larger context.",
                context=length - 1,
            )
        if reason == "cancelled":
            return Error(f"The answer is no whole {name}, since the call was cancelled.")
        try:
            return self._schema_class.model_validate_json(content)
        except ValueError as error:  # from a validator, which no schema can express
            faults = "; ".join(fault["msg"] for fault in getattr(error, "errors", list)())
            return Error(f"{name} refuses the answer: {faults}. `content` has its JSON.")

    def _release_session(self) -> None:
        self.session.is_busy = False
        if self._owns_session:
            self.session.close()
