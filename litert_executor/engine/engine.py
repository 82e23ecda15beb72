"""The engine: one model's passes, shared by all its requests."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from litert_executor.bundle.manifest import Manifest
from litert_executor.engine.image_cache import ImageCache
from litert_executor.engine.loop import EngineLoop
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prefix_cache import DEFAULT_MEGABYTES, PrefixCache
from litert_executor.engine.prompting import prepare_prompt
from litert_executor.engine.request import Request
from litert_executor.engine.results import Meter
from litert_executor.engine.scheduler import Batch, Scheduler
from litert_executor.engine.sequence import TokenSequence
from litert_executor.engine.session import Session
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import Scores
from litert_executor.images.tokens import plain
from litert_executor.sampling.grammar import Vocabulary
from litert_executor.sampling.guide import Guide
from litert_executor.sampling.processors import LogitsProcessor, Penalties, Suppression
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.speculator import Speculator
from litert_executor.speculation.widths import PassCosts
from litert_executor.text.language import Language
from litert_executor.text.prompt import Prompt
from litert_executor.text.reply_parser import ReplyForm

_LOGGER = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Engine:
    def __init__(
        self, executor: Executor, language: Language, manifest: Manifest, cache_megabytes: float = DEFAULT_MEGABYTES
    ) -> None:
        self.executor = executor
        self.language = language
        self.manifest = manifest
        self._costs = PassCosts(executor.widths, executor.accelerator, skips_padding=executor.backend.skips_padding)
        self.cache = PrefixCache(executor, int(cache_megabytes * 1e6))
        self.scheduler = Scheduler(executor, self.cache, self._costs)
        self.loop = EngineLoop()
        self.on_prefill: Callable[[int, int], object] | None = None  # is told a chunk's tokens, and how many are left
        self._draft_memory = Memory()  # what "auto" has learned
        self._image_cache = ImageCache()
        self._vocabulary: Vocabulary | None = None
        self._warned_of_greedy = False

    def step(self, requests: Sequence[Request]) -> None:
        """Runs one pass of the main model, for the requests that fit in it."""
        self.executor.check_open()
        _skip_time_of_readers(requests)
        batch = self.scheduler.schedule(requests)  # for each request, a prefill chunk or a draft tree
        scores = self._forward(batch)
        if not scores:  # the batch was empty, or its pass failed
            return
        committed = []
        for request, item, item_scores in zip(batch.requests, batch.items, scores, strict=True):
            with request.catching_errors():
                path = request.accept(item, item_scores, batch.width)  # stop rules may cut the run short
                self.executor.runner.commit(item.state, path)
                request.record_commit(item)
                committed.append((request, item, item_scores, path))

        # An app's code may use the model itself, so it runs only once the pass is committed.
        for request, item, item_scores, path in committed:
            with request.catching_errors():
                if self.on_prefill and item.is_prefill:
                    self.on_prefill(len(path), request.num_tokens_to_prefill)
                request.observe(item, item_scores, path)
        _count_time_of_others(batch)

    def request_for(
        self,
        prompt: Prompt,
        options: GenerateOptions,
        session: Session | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> Request:
        """As `request`, for any form of prompt."""
        self.executor.check_open()
        prepared = prepare_prompt(prompt, options, self.language, self.executor.context)
        return self.request(prepared.tokens, options, prepared.form, session, processors)

    def request(
        self,
        tokens: Sequence[int],
        options: GenerateOptions,
        form: ReplyForm = ReplyForm(),  # noqa: B008 - it is frozen
        session: Session | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> Request:
        """Validates the prompt and options, and returns a request that has not started.

        With a `session`, the request's KV cache is kept after it ends.
        """
        executor = self.executor
        executor.check_open()
        if options.width is not None:
            executor.check_width(options.width)
        executor.check_vocabulary(options.logit_bias or (), "logit_bias", "logit_bias")
        prompt = executor.checked_prompt(tokens)
        self._warn_if_greedy(options)
        if not options.isolated:
            self._image_cache.share(prompt)

        built_in: list[LogitsProcessor] = [Penalties(options, plain(prompt))] if Penalties.is_needed(options) else []
        if self.language.suppressed_tokens:
            built_in.append(Suppression(self.language.suppressed_tokens, executor.vocabulary_size))
        is_guided = Guide.is_needed(options)
        guide = Guide(options, form, self.vocabulary()) if is_guided else None
        sampler = Sampler(options, executor.vocabulary_size, [*built_in, *processors], guide)
        answer_grammar = guide.answer_grammar if guide else ()
        sequence = TokenSequence(prompt, options, form, self.language, executor.context, answer_grammar)
        # Plain quantized graphs round differently at each width. With a fixed one, earlier calls must not matter.
        is_repeatable = self.is_quantized and (options.width is not None or options.drafter == "none")
        is_isolated = options.isolated or (is_repeatable and not executor.backend.is_batch_invariant)
        memory = Memory() if is_isolated else self._draft_memory
        speculator = Speculator(options, executor, self._costs, sampler, sequence.stop_tokens, memory)
        meter = Meter(executor.accelerator, lambda: executor.graph_seconds)
        request = Request(sequence, options, sampler, speculator, meter, session)
        request.is_repeatable = is_repeatable
        return request

    def exclusively(self, work: Callable[[], _Result]) -> _Result:
        """Runs work on the cache between two passes."""

        def checked() -> _Result:
            self.executor.check_open()
            return work()

        return self.loop.run(checked)

    def vocabulary(self) -> Vocabulary:
        """The tokens as grammars see them. It is made when it is first needed."""
        self._vocabulary = self._vocabulary or Vocabulary(self.language, self.executor.vocabulary_size)
        return self._vocabulary

    @property
    def is_quantized(self) -> bool:
        return self.manifest.quantize != "none"

    def close(self) -> None:
        def free() -> None:
            self.cache.clear()
            self._draft_memory = Memory()
            self._image_cache = ImageCache()
            self.executor.close()

        self.loop.lock.run(free)

    def _forward(self, batch: Batch) -> list[Scores]:
        """Runs and times a pass. Returns no scores if it fails."""
        if not batch.items:
            return []
        runner = self.executor.runner
        _count_time_of_others(batch)
        start = time.perf_counter()
        try:
            scores = runner.forward(batch.items, batch.width)
        except Exception as error:
            if len(batch.requests) == 1:
                batch.requests[0].fail(error)
            for request in batch.requests:  # one text can spoil a pass, as by a float16 overflow, so each tries alone
                request.is_quarantined = True
            return []
        if not all(item.is_prefill for item in batch.items):
            rows = sum(len(item.tree) for item in batch.items)
            self._costs.record_pass(rows, batch.width, batch.cost_class, time.perf_counter() - start)
        for request in batch.requests:
            request.record_pass()
        if len(scores) > 1 and any(request.speculator.runs_app_code for request in batch.requests):
            return [one.copy() for one in scores]  # an app's drafter may run another pass before all are observed
        return scores

    def _warn_if_greedy(self, options: GenerateOptions) -> None:
        narrows = (options.top_k or 0) > 1 or 0 < options.top_p < 1 or 0 < options.min_p < 1
        if narrows and options.temperature == 0 and not self._warned_of_greedy:
            self._warned_of_greedy = True
            _LOGGER.warning(
                "top_k, top_p and min_p do nothing at temperature 0, which is greedy. Give a temperature to sample."
            )


def _skip_time_of_readers(requests: Sequence[Request]) -> None:
    """Between two steps a stream may have been with its reader, and that time is no part of any stage."""
    for request in requests:
        if request.is_streamed and request.has_first_token:
            request.meter.restart()


def _count_time_of_others(batch: Batch) -> None:
    for request in batch.requests:
        if request.has_first_token:
            request.meter.resume()
