"""The engine: one executor, shared by all the requests of a model."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from litert_executor.bundle.manifest import Manifest
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prefix_cache import DEFAULT_MEGABYTES, PrefixCache
from litert_executor.engine.request import Request
from litert_executor.engine.scheduler import Scheduler
from litert_executor.engine.sequence import TokenSequence
from litert_executor.engine.session import Session
from litert_executor.executor.executor import Executor
from litert_executor.sampling.guide import Guide
from litert_executor.sampling.processors import LogitsProcessor, Penalties, Suppression
from litert_executor.sampling.sampler import Sampler
from litert_executor.sampling.vocabulary import Vocabulary
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.speculator import Speculator
from litert_executor.speculation.widths import PassCosts
from litert_executor.text.language import Language
from litert_executor.text.reply_parser import ReplyForm

_LOGGER = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Engine:
    def __init__(
        self, executor: Executor, language: Language, manifest: Manifest, cache_megabytes: float = DEFAULT_MEGABYTES
    ) -> None:
        self.executor, self.language, self.manifest = executor, language, manifest
        self.cache = PrefixCache(executor, int(cache_megabytes * 1e6))
        self.scheduler = Scheduler(self.cache)
        self.on_prefill: Callable[[int, int], object] | None = None  # is told a chunk's tokens, and how many are left
        self._costs, self._memory = PassCosts(executor.accelerator, pays_by_row=executor.skips_padding), Memory()
        self._vocabulary: Vocabulary | None = None
        self._warned_of_greedy = False

    def step(self, request: Request) -> None:
        """Runs one pass of the main model, for the request whose turn it is."""
        if self.cache.activate(request):  # some of its tokens are not cached yet
            return self._prefill_chunk(request)
        tree, width = request.propose()
        while request.goes_on() and self.cache.activate(request):  # an app's drafter has used the model itself
            self._prefill_chunk(request)
        if not request.goes_on():
            return None
        scores = self.executor.score(tree, width)
        path = request.accept(tree, width, scores)  # stop rules may cut the run short
        self.cache.commit(request, path)
        return request.observe(tree, scores, path)

    def take_turn(self, request: Request) -> None:
        """Waits for the request's turn, and steps it until the scheduler ends that."""
        self.scheduler.take_turn(request, self.step)

    def request(
        self,
        tokens: Sequence[int],
        options: GenerateOptions,
        form: ReplyForm = ReplyForm(),  # noqa: B008 - it is frozen
        session: Session | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> Request:
        """Validates the prompt and options, and returns a request that has not started.

        With a `session`, the request's cache entries are kept after it ends.
        """
        executor = self.executor
        executor.check_open()
        if options.width is not None:
            executor.check_width(options.width)
        executor.check_vocabulary(options.logit_bias or (), "logit_bias", "logit_bias")
        prompt = executor.checked_prompt(tokens)
        self._warn_if_greedy(options)

        own: list[LogitsProcessor] = [Penalties(options, prompt)] if Penalties.are_in(options) else []
        if self.language.suppressed_tokens:
            own.append(Suppression(self.language.suppressed_tokens, executor.vocabulary_size))
        is_guided = Guide.is_needed(options, options)
        guide = Guide(options, options, form, self.vocabulary()) if is_guided else None
        sampler = Sampler(options, executor.vocabulary_size, [*own, *processors], guide)
        answer_grammar = guide.answer_grammar if guide else ()
        sequence = TokenSequence(prompt, options, form, self.language, executor.context, answer_grammar)
        # Plain quantized graphs round by shape. If no timing picks the shapes, earlier calls must not either.
        is_repeatable = self.is_quantized and (options.width is not None or options.drafter == "none")
        is_isolated = options.isolated or (is_repeatable and not executor.arithmetic)
        memory = Memory() if is_isolated else self._memory
        speculator = Speculator(options, executor, self._costs, sampler, sequence.stop_tokens, memory)
        request = Request(executor, sequence, sampler, speculator, session, options.schema_class)
        request.is_repeatable = is_repeatable
        return request

    def exclusively(self, work: Callable[[], _Result]) -> _Result:
        """Runs work on the cache in a turn of its own."""

        def checked() -> _Result:
            self.executor.check_open()
            return work()

        return self.scheduler.run(checked)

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
            self._memory = Memory()
            self.executor.close()

        self.scheduler.close(free)

    def _prefill_chunk(self, request: Request) -> None:
        count, logits = self.cache.prefill_chunk(request)
        if self.on_prefill:
            self.on_prefill(count, self.cache.missing(request))
        request.prefilled(logits)

    def _warn_if_greedy(self, options: GenerateOptions) -> None:
        narrows = (options.top_k or 0) > 1 or 0 < options.top_p < 1 or 0 < options.min_p < 1
        if narrows and options.temperature == 0 and not self._warned_of_greedy:
            self._warned_of_greedy = True
            _LOGGER.warning(
                "top_k, top_p and min_p do nothing at temperature 0, which is greedy. Give a temperature to sample."
            )
