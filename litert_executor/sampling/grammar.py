"""A grammar over tokens. It judges a token by its text, so any way to split a text into tokens will do."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import OptionError
from litert_executor.structured.grammar import Match
from litert_executor.structured.nodes import SchemaError
from litert_executor.structured.strings import PatternError
from litert_executor.text.language import Language
from litert_executor.text.prompt import encode_continuation

Logits = NDArray[np.float32]  # [vocabulary]
Pick = Callable[[Logits], int | None]  # draws a token, or gives None if all are forbidden


class Vocabulary:
    """A model's tokens as bytes."""

    def __init__(self, language: Language, size: int) -> None:
        self.tokenizer = language.tokenizer
        self.stop_tokens = frozenset(token for token in language.stop_tokens if token < size)
        self._size = size
        self.text_of: Callable[[int], bytes] = functools.cache(self.tokenizer.bytes_of)  # special tokens have none

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, with a special token spelled out."""
        return self.text_of(token) or self.tokenizer.special_tokens.get(token, "").encode()

    def tokens_of(self, text: str, *, raw: bool) -> list[int]:
        """The tokens of a text in the midst of a reply. Only if it is `raw` can it hold special tokens."""
        tokens = encode_continuation(text, self.tokenizer, raw=raw, context=len(text))
        return tokens if all(token < self._size for token in tokens) else []

    def branches(self, prefix: bytes) -> Iterator[tuple[bytes, NDArray[np.intp]]]:
        """The children of a node in the trie of tokens: each byte that follows `prefix`, with the tokens below it."""
        texts, tokens = self._sorted
        begin = bisect.bisect_right(texts, prefix)
        while begin < len(texts) and texts[begin].startswith(prefix):
            longer = texts[begin][: len(prefix) + 1]
            end = bisect.bisect_right(texts, longer, begin, key=operator.itemgetter(slice(len(longer))))
            yield longer[-1:], tokens[begin:end]
            begin = end

    @functools.cached_property
    def textless(self) -> NDArray[np.intp]:
        """Special tokens, and the spare rows of a padded vocabulary."""
        texts, tokens = self._sorted
        return tokens[: bisect.bisect_right(texts, b"")]

    @functools.cached_property
    def _sorted(self) -> tuple[list[bytes], NDArray[np.intp]]:
        """All tokens, sorted by their bytes. It is slow to make, and is needed only once a draw is overruled."""
        texts = [self.tokenizer.bytes_of(token) for token in range(self._size)]
        order = sorted(range(self._size), key=texts.__getitem__)
        return [texts[token] for token in order], np.array(order, np.intp)


@dataclasses.dataclass(frozen=True)
class Grammar:
    """How far a reply has got in a grammar. It never changes: `after` gives a new one."""

    match: Match
    option: str  # the option that it comes from, for errors
    vocabulary: Vocabulary
    markers: Mapping[int, bytes]  # the special tokens that have text in this reply

    def after_bytes(self, data: bytes) -> "Grammar | None":
        """The grammar after these bytes, or None if it does not allow them."""
        match = self._step(self.match, data)
        return Grammar(match, self.option, self.vocabulary, self.markers) if match else None

    def after(self, token: int) -> "Grammar | None":
        """The grammar after a token. None if it does not allow the token, or if that is a stop token."""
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
        text = self.match.forced_text()
        has_marker = any(marker.decode() in text for marker in self.markers.values())
        return self.vocabulary.tokens_of(text, raw=has_marker) if text else []

    def redraw(self, logits: Logits, pick: Pick) -> int | None:
        """Draws among the tokens that it allows, after it has overruled the model's own choice.

        Such a model is off its track, and its second choice is often to stall. So forced text comes in its usual
        spelling, and blanks, escapes and exponents that the text can do without are the last resort.
        """
        # A number that is a whole answer is often followed by a sentence's period. Another digit would change it.
        if self.option == "json_schema" and self.match.can_end:
            return min(self.vocabulary.stop_tokens)
        forced = self.forced_tokens()
        first = forced[0] if forced and logits[forced[0]] > -np.inf and self.allows(forced[0]) else None
        if first is not None and len(forced) > 1:  # the last forced token might better be part of a longer one
            return first
        token = self._draw_allowed(logits.copy(), pick, plainly=True)
        if token is None:
            token = first
        return self._draw_allowed(logits, pick, plainly=False) if token is None else token

    def _draw_allowed(self, logits: Logits, pick: Pick, *, plainly: bool) -> int | None:
        """Draws until a token is allowed. `plainly` rules out needless blanks, escapes and exponents.

        It masks lazily: a token that fails is masked with all the others that go wrong after the same prefix.
        """
        stops = list(self.vocabulary.stop_tokens)
        logits[np.setdiff1d(self.vocabulary.textless, [*self.markers, *stops])] = -np.inf
        stop_logits = logits[stops] if self.match.can_end else -np.inf

        def step(match: Match, byte: bytes) -> Match | None:
            after = self._step(match, byte)
            return after if after and (after.is_plain or not plainly) else None

        while True:
            logits[stops] = stop_logits  # a stop token may have text, and have been masked for that
            token = pick(logits)
            if token is None or token in stops:
                return token
            data = self._bytes_of(token)
            match = self.match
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
