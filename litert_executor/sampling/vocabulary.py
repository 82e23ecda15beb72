"""A model's tokens as bytes, for grammars."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.text.language import Language
from litert_executor.text.prompt import encode_sequel


class Vocabulary:
    def __init__(self, language: Language, size: int) -> None:
        self.tokenizer = language.tokenizer
        self.stop_tokens = frozenset(token for token in language.stop_tokens if token < size)
        self._size = size
        self.text_of: Callable[[int], bytes] = functools.cache(self.tokenizer.bytes_of)  # special tokens have none

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, with a special token spelled out."""
        return self.text_of(token) or self.tokenizer.special_tokens.get(token, "").encode()

    def tokens_of(self, text: str, *, raw: bool) -> list[int]:
        """A text as the model would go on with it. Unless it is `raw`, a special token's text is spelled out."""
        tokens = encode_sequel(text, self.tokenizer, raw=raw, context=len(text))
        return tokens if all(token < self._size for token in tokens) else []

    def branches(self, prefix: bytes) -> Iterator[tuple[bytes, NDArray[np.intp]]]:
        """Each byte that follows `prefix` in some token, with all the tokens that begin so. It walks a trie's node."""
        texts, tokens = self._in_order
        begin = bisect.bisect_right(texts, prefix)
        while begin < len(texts) and texts[begin].startswith(prefix):
            longer = texts[begin][: len(prefix) + 1]
            end = bisect.bisect_right(texts, longer, begin, key=functools.partial(_start, len(longer)))
            yield longer[-1:], tokens[begin:end]
            begin = end

    @functools.cached_property
    def textless(self) -> NDArray[np.intp]:
        """Special tokens, and the spare rows of a padded vocabulary."""
        texts, tokens = self._in_order
        return tokens[: bisect.bisect_right(texts, b"")]

    @functools.cached_property
    def _in_order(self) -> tuple[list[bytes], NDArray[Any]]:
        """All tokens, sorted by their bytes. It is slow to make, and is needed only once a draw is overruled."""
        texts = [self.tokenizer.bytes_of(token) for token in range(self._size)]
        order = sorted(range(self._size), key=texts.__getitem__)
        return [texts[token] for token in order], np.array(order, np.intp)


def _start(length: int, text: bytes) -> bytes:
    return text[:length]
