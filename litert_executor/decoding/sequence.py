"""The prompt and the tokens emitted after it, under the rules that end them."""

from collections.abc import Collection, Iterable

from litert_executor.decoding.options import GenerateOptions
from litert_executor.text.detokenizer import Detokenizer
from litert_executor.text.stop_strings import StopStrings
from litert_executor.text.tokenizer import Tokenizer


class TokenSequence:
    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
        context: int,
    ) -> None:
        self.tokens = list(prompt)
        self.finish_reason: str | None = None
        self._stop_tokens = () if options.ignore_eos else stop_tokens
        # The last token is never cached, so a full cache has given one more than it holds.
        self._limit = min(len(prompt) + options.max_tokens, context + 1)
        self._reason_at_limit = "length" if self._limit == len(prompt) + options.max_tokens else "context"
        self._detokenizer = Detokenizer(tokenizer)
        self._stop_strings = StopStrings(options.stop)
        self._new_text = ""

    @property
    def room(self) -> int:
        """How many more tokens may be emitted."""
        return self._limit - len(self.tokens)

    def extend(self, drawn: Iterable[int]) -> int:
        """Emits tokens until a rule ends the text. Returns how many it used, counting a stop token."""
        used = 0
        for token in drawn:
            used += 1
            if token in self._stop_tokens:
                self._finish("stop")
            else:
                self._emit(token)
            if self.finish_reason:
                break
        return used

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        text, self._new_text = self._new_text, ""
        return text

    def _emit(self, token: int) -> None:
        self.tokens.append(token)
        self._new_text += self._stop_strings.add(self._detokenizer.add(token))
        if self._stop_strings.found:
            self.finish_reason = "stop"
        elif not self.room:
            self._finish(self._reason_at_limit)

    def _finish(self, reason: str) -> None:
        self._new_text += self._stop_strings.add(self._detokenizer.finish()) + self._stop_strings.held
        self.finish_reason = "stop" if self._stop_strings.found else reason
