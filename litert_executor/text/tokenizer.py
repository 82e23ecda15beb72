"""A bundle's tokenizer, which can tell a template's special tokens from the same text in a user's message."""

import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from litert_executor.errors import OptionError


class Tokenizer:
    """What does not depend on the library that splits the text."""

    def __init__(self, special_tokens: Mapping[int, str]) -> None:
        self.special_tokens = special_tokens
        self.start: int | None = (
            None  # a token that goes before any text, as LiteRT-LM puts it, whatever the library says
        )
        self._special_ids = {text: token for token, text in special_tokens.items()}
        self._texts = sorted(special_tokens.values(), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")
        # Digits, since they pass unchanged through a template's filters and a tokenizer's normalizer.
        self._secret = str(secrets.randbits(128))
        self._quoted = re.compile(rf"{self._secret}-(\d+)-")

    def quote(self, text: str) -> str:
        """Hides the text of special tokens in such a way that `encode` spells it out as ordinary text."""
        return self._special_text.sub(lambda match: f"{self._secret}-{self._texts.index(match[0])}-", text)

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        return {self._special_ids[found]: found for text in texts for found in self._special_text.findall(text)}

    def markers(self) -> dict[str, int]:
        """The tokens that `json_for_grammars` renames, by their text."""
        return self._special_ids

    def unquote(self, text: str) -> str:
        return self._quoted.sub(lambda match: self._texts[int(match[1])], text)

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        """Tokenizes a text. `add_start` adds what the tokenizer puts around any text, such as a start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(
                f"The prompt is not valid Unicode: it holds {text[error.start]!r}. Check its encoding.", option="prompt"
            ) from None
        start = []
        if self.start is not None and (add_start or text.startswith(self.spelling(self.start))):
            start, text, add_start = [self.start], text.removeprefix(self.spelling(self.start)), False
        if self._secret not in text:
            return start + self._encode(text, add_start, aliased=False)
        text = self._special_text.sub(lambda match: self._alias(match[0]), text)
        return start + self._encode(self.unquote(text), add_start, aliased=True)

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        raise NotImplementedError

    def spelling(self, token: int) -> str:
        return self.special_tokens.get(token) or self.decode([token])

    def has_text(self, token: int) -> bool:
        """Whether a token has text: special tokens and the spare rows of a padded vocabulary have none."""
        raise NotImplementedError

    def json_for_grammars(self) -> str:
        """The tokenizer as JSON, with its special tokens renamed, or llguidance would take forced text for them."""
        raise NotImplementedError

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        """Runs the library.

        If `aliased`, special tokens are known only by their aliases.

        Encoding the pieces between special tokens one by one would put a leading space on each, in some tokenizers.
        """
        raise NotImplementedError

    def _alias(self, special: str) -> str:
        return f"{self._secret}+{self._texts.index(special)}+"


class JsonTokenizer(Tokenizer):
    """A tokenizer from a tokenizer.json."""

    def __init__(self, description: bytes) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(description)
        self._special = {id_: t for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        super().__init__({id_: token.content for id_, token in self._special.items()})

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not with_special)

    def markers(self) -> dict[str, int]:
        """With any added token in angle brackets, which llguidance takes for a special one."""
        added = self._tokenizer.get_added_tokens_decoder().items()
        return {token.content: id_ for id_, token in added if token.special or re.fullmatch("<.*>", token.content)}

    def json_for_grammars(self) -> str:
        names = self.markers()
        spelled = "|".join(re.escape(json.dumps(name, ensure_ascii=False)) for name in names) or "(?!)"
        return re.sub(spelled, lambda name: f'"<{self._secret}{name[0][1:-1]}>"', self._tokenizer.to_str())

    def has_text(self, token: int) -> bool:
        return token not in self.special_tokens and self._tokenizer.id_to_token(token) is not None

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        if not aliased:
            return self._tokenizer.encode(text, add_special_tokens=add_start).ids
        tokenizer, real_ids = self._aliased
        return [real_ids.get(id_, id_) for id_ in tokenizer.encode(text, add_special_tokens=add_start).ids]

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy that knows special tokens only by their aliases, and the real id of each alias."""
        tokenizer: Any = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        aliases = {
            id_: tokenizers.AddedToken(
                self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for id_, t in self._special.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {tokenizer.token_to_id(alias.content): id_ for id_, alias in aliases.items()}
