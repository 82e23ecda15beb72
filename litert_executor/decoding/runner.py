"""What a model's calls and conversations share: its executor, its text, and the turns that they take."""

import dataclasses
import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from litert_executor.bundle.manifest import Manifest
from litert_executor.decoding.call import Call
from litert_executor.decoding.drafting import Drafting
from litert_executor.decoding.grammar import Grammar, grammar_vocabulary
from litert_executor.decoding.loop import decode
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.results import Logprob, Piece
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.scoring import score_tokens
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.shaping import Penalties, Shaper
from litert_executor.decoding.turns import Lane, Turns
from litert_executor.decoding.widths import PassCosts
from litert_executor.executor.executor import Executor
from litert_executor.executor.snapshot import Snapshot
from litert_executor.runtime.device import close_environment
from litert_executor.text.language import Language
from litert_executor.text.tool_calls import CallFormat

_LOGGER = logging.getLogger(__name__)


class Runner:
    def __init__(self, executor: Executor, language: Language, manifest: Manifest, environment: Any = None) -> None:
        """It closes the executor, and then `environment`, at the latest when its last user has gone."""
        self.executor, self.language, self.manifest = executor, language, manifest
        self.turns = Turns(executor)
        self._costs = PassCosts(executor.accelerator)
        self._is_quantized = manifest.quantize != "none"
        self._warned_of_greedy = False
        self._close = weakref.finalize(self, _close, executor, environment)

    def call(
        self,
        tokens: Sequence[int],
        options: GenerateOptions,
        lane: Lane | None = None,
        shapers: Sequence[Shaper] = (),
        call_format: CallFormat | None = None,
    ) -> Call:
        """Refuses whatever is wrong, and runs nothing yet. With a `lane`, the call's cached rows are kept in it."""
        executor = self.executor
        executor.check_open()
        if options.width is not None:
            executor.check_width(options.width)
        executor.check_vocabulary(options.logit_bias or (), "logit_bias")
        prompt = executor.checked_prompt(tokens)
        self._warn_if_greedy(options)

        grammar = Grammar(options, self._grammar_vocabulary) if options.is_structured else None
        penalties = [Penalties(options, prompt)] if Penalties.are_in(options) else []
        sampler = Sampler(options, executor.vocabulary_size, [*penalties, *shapers], grammar)
        sequence = TokenSequence(prompt, options, self.language, executor.context)
        drafting = Drafting(options, executor, self._costs, sampler, sequence.stop_tokens)
        # For plain graphs, whose shapes round differently: if no timing picks them, the cache's history must not.
        repeatable = self._is_quantized and (options.width is not None or options.drafter == "none")

        def start(*, whole: bool) -> Iterator[Piece]:
            pieces = decode(executor, sequence, sampler, drafting, repeatable=repeatable)
            for piece in self.turns.take(pieces, prompt, lane, sequence.is_cancelled, whole=whole):
                if piece.result and call_format and options.tools:
                    calls = call_format.calls(piece.result.text, options.tools)
                    piece = dataclasses.replace(piece, result=dataclasses.replace(piece.result, tool_calls=calls))
                yield piece

        return Call(start, sequence)

    def score(
        self, prompt: Sequence[int], tokens: Sequence[int], alternatives: int, lane: Lane | None = None
    ) -> list[Logprob]:
        self.executor.checked_prompt([*self.executor.checked_prompt(prompt), *tokens[:-1]])
        self.executor.check_vocabulary(tokens, "The text to score")
        with self.turns.one(prompt, lane):
            return score_tokens(self.executor, prompt, tokens, alternatives, repeatable=self._is_quantized)

    def prefilled(self, tokens: Sequence[int]) -> Snapshot:
        with self.turns.one(tokens, None):
            self.executor.prefill(tokens[self.executor.rewind_for(tokens, repeatable=False) :])
            return self.executor.save()

    def close(self) -> None:
        self.turns.close(self._close)

    @functools.cached_property
    def _grammar_vocabulary(self) -> Any:
        return grammar_vocabulary(self.language, self.executor.vocabulary_size)

    def _warn_if_greedy(self, options: GenerateOptions) -> None:
        narrows = (options.top_k or 0) > 1 or 0 < options.top_p < 1 or 0 < options.min_p < 1
        if narrows and options.temperature == 0 and not self._warned_of_greedy:
            self._warned_of_greedy = True
            _LOGGER.warning(
                "top_k, top_p and min_p do nothing at temperature 0, which is greedy. Give a temperature to sample."
            )


def _close(executor: Executor, environment: Any) -> None:
    executor.close()
    if environment is not None:
        close_environment(environment)
