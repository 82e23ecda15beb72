"""A loaded model: text in, text out."""

import threading
import weakref
from collections.abc import Generator, Iterator
from typing import Any, Self

from litert_executor.bundle.bundle import Bundle
from litert_executor.decoding.loop import decode
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.widths import PassCosts
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.runtime.device import create_environment
from litert_executor.runtime.logs import quietly
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.prompt import Prompt, encode_prompt
from litert_executor.text.tokenizer import Tokenizer


class Model:
    """Made by `load`. Calls from several threads are served in turn."""

    def __init__(self, bundle: Bundle, accelerator: str, threads: int | None, environment: Any) -> None:
        manifest = bundle.manifest()
        self._quantized = manifest.quantize != "none"
        self._stop_tokens = bundle.stop_tokens()
        self._tokenizer = Tokenizer(bundle.tokenizer_json())
        self._template = (
            ChatTemplate(manifest.chat_template, manifest.special_tokens) if manifest.chat_template else None
        )
        self._costs = PassCosts()
        self._turn = threading.RLock()

        owned: list[Any] = []  # closed last to first, at the latest when this object goes
        self._close = weakref.finalize(self, _close_all, owned)
        if environment is None:
            environment = create_environment()
            owned.append(environment)
        self.executor = NpuExecutor(environment, bundle, accelerator, threads)
        owned.append(self.executor)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answers a string, a list of messages or a list of token ids. docs/api.md lists the options."""
        with self._turn:
            *_, last = self.stream(prompt, **options)
        assert last.result is not None
        return last.result

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """As `generate`, piece by piece. Bad input is refused here, before the first piece is asked for."""
        executor, chosen = self.executor, GenerateOptions.of(options)
        executor.check_open()
        if chosen.width is not None:
            executor.check_width(chosen.width)
        tokens = encode_prompt(prompt, self._tokenizer, self._template, raw=chosen.raw, context=executor.context)
        sequence = TokenSequence(
            executor.checked_prompt(tokens), chosen, self._tokenizer, self._stop_tokens, executor.context
        )
        # Quantization magnifies rounding. Where no timing picks the shapes, the cache's history must not pick them.
        repeatable = self._quantized and (chosen.width is not None or chosen.drafter == "none")
        return self._in_turn(decode(executor, sequence, chosen, self._costs, repeatable=repeatable))

    def close(self) -> None:
        """Frees the model. An environment that was passed to `load` stays open."""
        with self._turn:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_turn(self, pieces: Iterator[Piece]) -> Generator[Piece, None, None]:
        while True:
            with self._turn:
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece


def _close_all(owned: list[Any]) -> None:
    with quietly():
        while owned:
            owned.pop().close()
