"""Holds a text to a grammar, through llguidance."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import Error, OptionError
from litert_executor.sampling import schema_faults
from litert_executor.text.language import Language
from litert_executor.text.tokenizer import Tokenizer

_LOGGER = logging.getLogger(__name__)


class Vocabulary:
    """The tokenizer as llguidance takes it. It is slow to make, so keep it."""

    def __init__(self, language: Language, size: int) -> None:
        import llguidance  # not needed for free text

        if not language.stop_tokens:
            raise Error("This model has no stop token, so it could not end structured output. Set its eos_token_id.")
        self.markers = {text: token for text, token in language.tokenizer.markers().items() if token < size}
        self._marker_texts = {token: text for text, token in self.markers.items()}
        try:
            self.tokens = llguidance.LLTokenizer(_within(language.tokenizer, size), size, sorted(language.stop_tokens))
        except ValueError as error:
            raise Error(
                f"llguidance cannot use this model's tokenizer ({error}), so its text cannot be structured."
            ) from None

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        return self._marker_texts[token].encode() if token in self._marker_texts else self.tokens.decode_bytes([token])


def _within(tokenizer: Tokenizer, size: int) -> str:
    """The tokenizer's JSON, less added tokens that the model has no rows for, such as Gemma 3's for images."""
    if size not in tokenizer.special_tokens and not tokenizer.has_text(size):
        return tokenizer.json_for_grammars()
    description = json.loads(tokenizer.json_for_grammars())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < size]
    if isinstance(pieces := description["model"]["vocab"], dict):
        description["model"]["vocab"] = {piece: id_ for piece, id_ in pieces.items() if id_ < size}
    return json.dumps(description)


class Grammar:
    """A logits processor that allows only what a grammar does."""

    def __init__(self, source: dict[str, Any] | list[dict[str, Any]], option: str, vocabulary: Vocabulary) -> None:
        """`source` is one of llguidance's grammars, or several, of which the first names the others."""
        from llguidance import LLMatcher, LLParserLimits

        self._what, self._tokens, self.bytes_of = option, vocabulary.tokens, vocabulary.bytes_of
        self._stop_tokens = frozenset(self._tokens.eos_tokens)
        text = json.dumps({"grammars": source if isinstance(source, list) else [source]})
        self._matcher = LLMatcher(self._tokens, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._allowed(self._tokens.vocab_size)  # shows a grammar that no text fits
        for warning in self._matcher.get_grammar_warnings():
            _LOGGER.warning("In the %s: %s", self._what, warning)

    def restarted(self) -> Self:
        self._matcher.reset()
        return self

    def accepts(self, text: str) -> bool:
        """Whether this text may come next."""
        tokens = self._tokenized(text)
        return not tokens or self._matcher.validate_tokens(tokens) == len(tokens)

    def after_text(self, text: str) -> Self:
        """Advances past a text that was drawn before the grammar came into force."""
        for token in self._tokenized(text):
            self.advance(token)
        return self

    def _tokenized(self, text: str) -> list[int]:
        return self._tokens.greedy_tokenize(text)

    @property
    def is_complete(self) -> bool:
        """Whether nothing but a stop token can follow."""
        return self._matcher.is_stopped()

    def apply(self, logits: NDArray[np.float32]) -> None:
        np.copyto(logits, -np.inf, where=~self._allowed(len(logits)))

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
        self._check()

    def allowed_tokens(self) -> list[int]:
        return np.flatnonzero(self._allowed(self._tokens.vocab_size)).tolist()

    def forced(self) -> list[int]:
        return [] if self.is_complete else self._matcher.compute_ff_tokens()

    def allows(self, token: int) -> bool:
        """Whether a token may be drafted next. A row for a stop token would gain nothing."""
        return not (self.is_complete or token in self._stop_tokens) and self._matcher.validate_tokens([token]) == 1

    @contextlib.contextmanager
    def after(self, tokens: Sequence[int]) -> Iterator[None]:
        """Advances past these tokens for the length of the block."""
        if tokens:
            self._matcher.consume_tokens(list(tokens))
        yield
        if tokens:
            self._matcher.rollback(len(tokens))
        self._check()

    def _allowed(self, size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:400]
            reason = reason if self._what == "regex" else schema_faults.explained(reason)
            raise OptionError(f"The {self._what} cannot be used: {reason}. Correct or simplify it.", option=self._what)
