"""A loaded model: text in, text out."""

import logging
import weakref
from collections.abc import Generator, Iterator
from typing import Any, Self

from litert_executor.bundle.manifest import Manifest
from litert_executor.decoding.drafting import Drafting
from litert_executor.decoding.loop import decode
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.turns import Turns
from litert_executor.decoding.widths import PassCosts
from litert_executor.executor.executor import Executor
from litert_executor.runtime.device import close_environment
from litert_executor.text.language import Language
from litert_executor.text.prompt import Prompt, encode_prompt

_LOGGER = logging.getLogger(__name__)


class Model:
    """Made by `load`. Calls from several threads are served in turn."""

    def __init__(self, executor: Executor, language: Language, manifest: Manifest, environment: Any = None) -> None:
        """It closes the executor, and then `environment`, at the latest when it goes itself."""
        self.executor = executor
        self._language, self._manifest = language, manifest
        self._costs = PassCosts()
        self._warned_of_greedy = False
        self._turns = Turns()
        self._close = weakref.finalize(self, _close, executor, environment)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answers a string, a list of messages or a list of token ids. docs/api.md lists the options."""
        with self._turns.lock:
            *_, last = self.stream(prompt, **options)
        assert last.result is not None
        return last.result

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """As `generate`, piece by piece. Bad input is refused here, before the first piece is asked for."""
        executor, chosen = self.executor, GenerateOptions.of(options)
        executor.check_open()
        if chosen.width is not None:
            executor.check_width(chosen.width)
        language = self._language
        tokens = encode_prompt(prompt, language.tokenizer, language.template, raw=chosen.raw, context=executor.context)
        sequence = TokenSequence(executor.checked_prompt(tokens), chosen, language, executor.context)
        if chosen.temperature == 0 and ((chosen.top_k or 0) > 1 or 0 < chosen.top_p < 1) and not self._warned_of_greedy:
            self._warned_of_greedy = True
            _LOGGER.warning(
                "top_k and top_p do nothing at temperature 0, which is greedy. Give a temperature to sample."
            )
        # Quantization magnifies rounding. Where no timing picks the shapes, the cache's history must not pick them.
        repeatable = self._manifest.quantize != "none" and (chosen.width is not None or chosen.drafter == "none")
        sampler = Sampler(chosen, executor.vocabulary_size)
        drafting = Drafting(chosen, executor, self._costs, sampler.noise)
        pieces = decode(executor, sequence, sampler, drafting, repeatable=repeatable)
        return self._kept_alive(self._turns.take(executor, pieces))

    def close(self) -> None:
        """Frees the model. An environment that was passed to `load` stays open."""
        with self._turns.lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _kept_alive(self, pieces: Iterator[Piece]) -> Generator[Piece, None, None]:
        """A stream holds on to its model, which would otherwise close when its last name goes."""
        yield from pieces


def _close(executor: Executor, environment: Any) -> None:
    executor.close()
    if environment is not None:
        close_environment(environment)
