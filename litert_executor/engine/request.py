"""One call's state, from its prompt to its result."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Meter, Piece, Result
from litert_executor.engine.sequence import TokenSequence
from litert_executor.engine.session import Session
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.executor.batch import BatchItem, Scored, SequenceState
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.images.tokens import bidirectional_rows
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.speculator import Speculator, accept


class Request:
    """The engine advances it, and a reader takes its `pieces` or its `error`."""

    def __init__(
        self,
        sequence: TokenSequence,
        options: GenerateOptions,
        sampler: Sampler,
        speculator: Speculator,
        meter: Meter,
        session: Session | None,
    ) -> None:
        self.sequence = sequence
        self.prompt_length = len(sequence.tokens)
        self.sampler = sampler
        self.speculator = speculator
        self.meter = meter
        self.width = options.width
        self._schema_class = options.schema_class
        self._context = contextvars.copy_context()  # an app's drafter runs in it, whichever thread steps the engine

        # The scheduler's and the prefix cache's.
        self.session = session or Session()
        self._owns_session = session is None
        self.state = SequenceState([])  # until the prefix cache attaches it
        self.num_computed_tokens: int | None = None  # how many of its tokens were cached after its last pass
        self.queue_position = 0
        self.is_repeatable = False  # whether its text must not depend on what else the model runs, or has run
        self.is_interactive = True  # otherwise it is part of a batch, and only throughput counts
        self.is_quarantined = False  # whether a pass that it shared has failed
        self.was_evicted = False

        # The reader's.
        self.pieces: collections.deque[Piece] = collections.deque()  # that it has yet to take
        self.error: BaseException | None = None
        self.on_output: Callable[[], object] | None = None
        self.is_streamed = False  # otherwise all its text comes as one piece

        self.has_first_token = False
        self.is_finished = False
        self._started = threading.Lock()  # taken once: by the engine, or by a cancel that comes before it
        self._is_started = False
        self._proposal: DraftTree | None = None
        self._given: list[Piece] = []
        self._calls: list[dict[str, Any]] = []  # that have been checked

    @property
    def num_tokens_to_cache(self) -> int:
        """How many of its tokens must be cached before it can draw. The last one drawn is the root of the next tree."""
        return len(self.sequence.tokens) - 1 if self.has_first_token else len(self.sequence.tokens)

    @property
    def num_tokens_to_prefill(self) -> int:
        """How many tokens it has yet to prefill."""
        return self.num_tokens_to_cache - self.state.length

    @property
    def was_admitted(self) -> bool:
        return self.num_computed_tokens is not None

    @property
    def has_proposal(self) -> bool:
        return self._proposal is not None

    @property
    def has_output(self) -> bool:
        return bool(self.pieces) or self.error is not None

    def start(self) -> bool:
        """Claims it for the engine. Returns False if its reader has withdrawn it."""
        self._is_started = self._is_started or self._started.acquire(blocking=False)
        return self._is_started

    def withdraw_if_cancelled(self) -> None:
        """Finishes a cancelled request that the engine has not started. Its reader calls this, without any lock."""
        if self.sequence.is_cancelled() and self._started.acquire(blocking=False):
            self.finish_if_over()

    def finish_if_over(self) -> None:
        """Gives the last piece, if the answer has ended or been cancelled."""
        self.sequence.finish_if_cancelled()
        if self.sequence.finish_reason and not self.is_finished:
            self._finish()

    @property
    def rows_of_next_image(self) -> int:
        """The rows of an image that comes next, if they see each other and so need a pass of their own. Otherwise 0."""
        return bidirectional_rows(self.sequence.tokens[self.state.length]) if self.num_tokens_to_prefill else 0

    def prefill_item(self, count: int) -> BatchItem:
        """The next `count` tokens that are not cached, or those of them before an image that needs its own pass."""
        tokens = self.sequence.tokens[self.state.length : self.state.length + count]
        if not self.rows_of_next_image:
            tokens = list(itertools.takewhile(lambda token: not bidirectional_rows(token), tokens))
        is_last = len(tokens) == self.num_tokens_to_prefill
        return BatchItem(self.state, DraftTree.chain(tokens), Scored.LAST if is_last else Scored.NONE)

    def propose(self, prices: Prices, max_depth: int) -> DraftTree:
        """The draft tree for its next pass. The drafter is asked once, even if that pass is put off."""
        if self._proposal is None:
            self.meter.resume()
            depth = min(self.sequence.room - 1, max_depth)
            tokens = self.sequence.plain_tokens
            self._proposal = self._context.run(self.speculator.propose, tokens, self.state, prices, depth)
            self.meter.lap("draft", in_graphs="draft_graphs")
        return self._proposal

    def record_pass(self) -> None:
        if self.has_first_token:
            self.meter.lap("buffers", in_graphs="graphs")
        else:
            self.meter.lap("prefill")

    def accept(self, item: BatchItem, scores: Scores, width: int) -> list[int]:
        """Draws tokens from its rows of a pass, and returns the rows to commit."""
        tree = item.tree
        if item.is_prefill:
            return list(range(len(tree)))
        self.meter.resume()
        self._proposal = None
        path, tokens = accept(tree, scores, self.sampler, len(self.sequence.tokens))
        self.meter.lap("accept")
        drafters = [tree.sources[row][0] for row in path[1:]]
        path = path[: self.sequence.extend(tokens, drafters, is_complete=self.sampler.is_complete)]
        self.meter.count_pass(tree, width, path)
        self.meter.lap("text")
        return path

    def record_commit(self, item: BatchItem) -> None:
        self.num_computed_tokens = item.state.length
        self.meter.lap("commit" if self.has_first_token else "prefill")

    def observe(self, item: BatchItem, scores: Scores, path: list[int]) -> None:
        """Shows the drafter a committed pass, or draws the first token after a prefill. Then gives out new text."""
        if not item.is_prefill:
            self.meter.resume()
            self._context.run(self.speculator.observe, item.tree, scores, path)
            if self.sequence.finish_reason:
                self.speculator.finish(self.sequence.plain_tokens, self.prompt_length)
            self.meter.lap("draft")
        elif item.scored is Scored.LAST and not self.has_first_token:
            self._draw_first_token(scores)
        self._give_text()
        self.finish_if_over()

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Sends an error to this request's reader, so that the others in its pass go on."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.release()
        self.wake_reader()

    def wake_reader(self) -> None:
        if self.on_output:
            self.on_output()

    def release(self) -> None:
        """Ends it, with or without a result. Any thread may call it."""
        if not self.is_finished:
            self.is_finished = True
            self.session.is_busy = False
            if self._owns_session:
                self.session.close()

    def _draw_first_token(self, scores: Scores) -> None:
        prompt = list(self.sequence.plain_tokens)
        self.has_first_token = True
        token = self.sampler.draw(scores.logits[0], len(prompt))
        self.sequence.extend([token], is_complete=self.sampler.is_complete)
        self._context.run(self.speculator.start, prompt)
        self.meter.lap("prefill")

    def _check_new_calls(self) -> None:
        """No reader is told that a call is whole before it is known to fit its tool."""
        if self.sampler.guide:
            self._calls += map(self.sampler.guide.checked_call, self.sequence.parser.calls[len(self._calls) :])

    def _give_text(self) -> None:
        self._check_new_calls()
        if self.is_streamed and not self.sequence.finish_reason:
            piece = self.sequence.take_piece()
            if piece.text:
                self._given.append(piece)
                self._give(piece)

    def _give(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.wake_reader()

    def _finish(self) -> None:
        sequence = self.sequence
        assert sequence.finish_reason
        last = sequence.take_piece()
        pieces = [*self._given, last]
        text = "".join(piece.text for piece in pieces)
        content = "".join(piece.content for piece in pieces)
        answer = sequence.tokens[self.prompt_length :]
        logprobs = self.sampler.logprobs
        self._check_new_calls()
        result = Result(
            text=text,
            tokens=answer,
            prompt_tokens=sequence.plain_tokens[: self.prompt_length],
            finish_reason=sequence.finish_reason,
            stats=self.meter.stats(),
            logprobs=logprobs and logprobs[: len(answer)],
            tool_calls=self._calls or sequence.answer_as_calls(text),
            reasoning="".join(piece.reasoning for piece in pieces),
            content=content,
            parsed=self._parsed(content),
        )
        self.state.truncate(self.state.length)  # frees the room that it had for drafts
        self.state = SequenceState([])
        self.release()
        self._give(dataclasses.replace(last, result=result))

    def _parsed(self, content: str) -> Any:
        """The answer as an instance of its class, or else the error that says why it is none."""
        if not self._schema_class or self.sequence.parser.calls:
            return None
        name = self._schema_class.__name__
        reason = self.sequence.finish_reason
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
