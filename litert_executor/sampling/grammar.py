"""A grammar over tokens. It judges a token by its text, so any way to split a text into tokens will do."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import OptionError
from litert_executor.sampling.vocabulary import Vocabulary
from litert_executor.structured.grammar import Match
from litert_executor.structured.nodes import SchemaError
from litert_executor.structured.patterns import PatternError

Logits = NDArray[np.float32]
Pick = Callable[[Logits], int | None]  # draws a token, or gives None if all are forbidden


@dataclasses.dataclass(frozen=True)
class Grammar:
    """How far a reply has got in a grammar. It never changes: `after` gives a new one."""

    match: Match
    option: str  # that it comes from
    vocabulary: Vocabulary
    markers: Mapping[int, bytes]  # the special tokens that have text in this reply
    ends_when_overruled: bool = False

    def after_bytes(self, data: bytes) -> "Grammar | None":
        """None if it does not allow these bytes next."""
        match = self._step(self.match, data)
        if match is None:
            return None
        return Grammar(match, self.option, self.vocabulary, self.markers, self.ends_when_overruled)

    def after(self, token: int) -> "Grammar | None":
        """None if it does not allow the token next, or that is a stop token."""
        if token in self.vocabulary.stop_tokens:
            return None
        data = self._bytes_of(token)
        if data:
            return self.after_bytes(data)
        # As in any other reply, a special token in the midst of free text adds nothing to it.
        return self if token in self.vocabulary.tokenizer.special_tokens and self.match.is_in_text else None

    def allows(self, token: int) -> bool:
        return self.match.can_end if token in self.vocabulary.stop_tokens else self.after(token) is not None

    def forced_tokens(self) -> list[int]:
        """The tokens of the text that is forced next, in its usual spelling."""
        text = self.match.hint()
        has_marker = any(marker.decode() in text for marker in self.markers.values())
        return self.vocabulary.tokens_of(text, raw=has_marker) if text else []

    hinted = forced_tokens

    def redraw(self, logits: Logits, pick: Pick) -> int | None:
        """Draws among the tokens that it allows, after it has overruled the model's own choice.

        Such a model is off its track, and its second choice is often to stall. So forced text comes in its usual
        spelling, and blanks, escapes and exponents that the text can do without are the last resort.
        """
        if self.ends_when_overruled and self.match.can_end:
            return min(self.vocabulary.stop_tokens)
        hinted = self.forced_tokens()
        forced = hinted[0] if hinted and logits[hinted[0]] > -np.inf and self.allows(hinted[0]) else None
        if forced is not None and len(hinted) > 1:  # the last might better be part of a longer token
            return forced
        token = self._draw_allowed(logits.copy(), pick, plainly=True)
        if token is None:
            token = forced
        return self._draw_allowed(logits, pick, plainly=False) if token is None else token

    def _draw_allowed(self, logits: Logits, pick: Pick, *, plainly: bool) -> int | None:
        """Masks lazily: each token that fails takes with it all those that go wrong after the same start."""
        kept = [*self.markers, *self.vocabulary.stop_tokens]
        logits[np.setdiff1d(self.vocabulary.textless, kept)] = -np.inf
        stops = list(self.vocabulary.stop_tokens)
        stop_logits = logits[stops] if self.match.can_end else -np.inf  # a stop token may have text

        def step(match: Match, byte: bytes) -> Match | None:
            after = self._step(match, byte)
            return after if after and (after.is_plain or not plainly) else None

        while True:
            logits[stops] = stop_logits
            token = pick(logits)
            if token is None or token in stops:
                return token
            data, match = self._bytes_of(token), self.match
            for length in range(len(data)):
                after = step(match, data[length : length + 1])
                if after is None:
                    break
                match = after
            else:
                return token
            logits[token] = -np.inf
            for byte, tokens in self.vocabulary.branches(data[:length]):
                if step(match, byte) is None:
                    logits[tokens] = -np.inf

    def _bytes_of(self, token: int) -> bytes:
        return self.markers.get(token) or self.vocabulary.text_of(token)

    def _step(self, match: Match, data: bytes) -> Match | None:
        try:
            return match.after(data)
        except (PatternError, SchemaError, RecursionError) as error:
            raise OptionError(
                f"The {self.option} is too complex to follow any further ({error}). Simplify it.", option=self.option
            ) from None
