"""A bundle's tokenizer, which can tell a template's special tokens from the same text in a user's message.

A *marker* is a special token, or an added token that a template uses as one, such as Qwen's `<tool_response>`. Before a
message is rendered, `quote` replaces each marker in it with a secret stand-in. `encode` then gives the template's
markers their own ids, and tokenizes the quoted ones as ordinary text.
"""

import abc
import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from litert_executor.errors import OptionError
from litert_executor.text.markers import any_of

BRACKETED = re.compile(r"<.+>|\[.+\]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level tokenizer spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = dict(enumerate((byte for byte in range(0x100) if byte not in _PRINTABLE), start=0x100))


class Tokenizer(abc.ABC):
    """The part of a tokenizer that does not depend on the library that splits the text."""

    def __init__(self, special_tokens: Mapping[int, str], added_markers: Mapping[int, str] | None = None) -> None:
        """Both arguments map ids to texts. `added_markers` are the added tokens that may be markers."""
        self.special_tokens = special_tokens
        self._marker_texts = {**special_tokens, **(added_markers or {})}
        self.added_markers = frozenset((added_markers or {}).values())
        self.start: int | None = None  # a token that goes before any text, as LiteRT-LM puts it
        self._special_ids = {text: token for token, text in special_tokens.items()}
        self._texts = [*self._special_ids, *self.added_markers]  # a stand-in holds an index into these
        self._indices = {text: index for index, text in enumerate(self._texts)}
        self._special_text = any_of(frozenset(self._special_ids))
        # Digits, since they pass unchanged through a template's filters and a tokenizer's normalizer.
        self._secret = str(secrets.randbits(128))
        self._quoted = re.compile(rf"{self._secret}-(\d+)-")

    def quote(self, text: str, markers: frozenset[str] = frozenset()) -> str:
        """Hides special tokens, and these of `added_markers`, so that `encode` spells them out as ordinary text."""
        for pattern in (self._special_text, any_of(markers)):
            text = pattern.sub(lambda match: self._stand_in(match[0]), text)
        return text

    def _stand_in(self, marker: str) -> str:
        """It keeps a leading `<`, since MiniCPM5's template looks for one to decide which values go in CDATA."""
        bracket = "<" if marker.startswith("<") else ""
        return f"{bracket}{self._secret}-{self._indices[marker]}-"

    def unquote(self, text: str) -> str:
        return self._quoted.sub(lambda match: self._texts[int(match[1])].removeprefix("<"), text)

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        """The special tokens that occur in any of the texts, by id."""
        return {self._special_ids[found]: found for text in texts for found in self._special_text.findall(text)}

    def marker_of(self, token: int) -> str:
        """The text of a special token, or of one of `added_markers`. Empty for any other."""
        return self._marker_texts.get(token, "")

    def has_marker(self, text: str) -> bool:
        """Whether a text is one special token, or one of `added_markers`."""
        return text in self._indices

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        """Tokenizes a text. `add_start` adds what the tokenizer puts around any text, such as a start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(
                f"The prompt is not valid Unicode: it holds {text[error.start]!r}. Check its encoding.", option="prompt"
            ) from None
        start = []
        if self.start is not None:
            # Twice, where a template spells out the token that LiteRT-LM adds. SentencePiece reads neither from text.
            spelling = self.spelling(self.start)
            count = int(text.startswith(spelling)) + int(bool(spelling) and text.startswith(2 * spelling))
            start = [self.start] * max(count, add_start)
            text = text.removeprefix(count * spelling)
        add_start = add_start and not start
        if self._secret not in text:
            return start + self._encode(text, add_start, aliased=False)
        text = any_of(frozenset(self._texts)).sub(lambda match: self._alias(match[0]), text)
        return start + self._encode(self.unquote(text), add_start, aliased=True)

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        """The text of some tokens. Special tokens are left out, unless `with_special`."""

    def spelling(self, token: int) -> str:
        """A token's text, even if it is a special token."""
        return self.special_tokens.get(token) or self.decode([token])

    @abc.abstractmethod
    def has_text(self, token: int) -> bool:
        """Whether a token has text: special tokens and the spare rows of a padded vocabulary have none."""

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A special token adds nothing."""
        if not self.has_text(token):
            return b""
        lead, lead_text = self._lead
        text = self.decode([*lead, token]).removeprefix(lead_text)
        if "\ufffd" not in text:
            return text.encode()
        piece = self._piece(token)
        byte = _BYTE_PIECE.fullmatch(piece)
        if byte:
            return bytes.fromhex(byte[1])
        try:
            return piece.translate(_UNPRINTABLE).encode("latin-1")
        except UnicodeEncodeError:  # the token really has a replacement character
            return text.encode()

    @functools.cached_property
    def _lead(self) -> tuple[list[int], str]:
        """Tokens to put before one that is decoded, and their text. Some tokenizers drop the first token's space."""
        tokens = self.encode("a", add_start=False)
        return tokens, self.decode(tokens)

    @abc.abstractmethod
    def _piece(self, token: int) -> str:
        """A token as the vocabulary spells it."""

    @abc.abstractmethod
    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        """Runs the library. If `aliased`, only a marker's alias gives its id, and its own text is ordinary text.

        Aliases let the whole text be encoded in one call. If the pieces between markers were encoded one by one, some
        tokenizers would put a space before each.
        """

    def _alias(self, special: str) -> str:
        return f"{self._secret}+{self._indices[special]}+"


class JsonTokenizer(Tokenizer):
    """A tokenizer from a tokenizer.json."""

    def __init__(self, description: bytes) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(description)
        added = self._tokenizer.get_added_tokens_decoder().items()
        self._markers = {id_: token for id_, token in added if token.special or BRACKETED.fullmatch(token.content)}
        super().__init__(
            {id_: token.content for id_, token in self._markers.items() if token.special},
            {id_: token.content for id_, token in self._markers.items() if not token.special},
        )

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not with_special)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def has_text(self, token: int) -> bool:
        return token not in self.special_tokens and self._tokenizer.id_to_token(token) is not None

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        if not aliased:
            return self._tokenizer.encode(text, add_special_tokens=add_start).ids
        tokenizer, real_ids = self._aliased
        return [real_ids.get(id_, id_) for id_ in tokenizer.encode(text, add_special_tokens=add_start).ids]

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy that knows special tokens and markers only by their aliases, and the real id of each alias."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._markers
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        aliases = {
            id_: tokenizers.AddedToken(
                self._alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for id_, token in self._markers.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {tokenizer.token_to_id(alias.content): id_ for id_, alias in aliases.items()}
