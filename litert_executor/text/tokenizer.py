"""A bundle's tokenizer, which can tell a template's control tokens from the same text in a user's message."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from litert_executor.errors import OptionError


class Tokenizer:
    """What does not depend on the library that splits the text."""

    def __init__(self, controls: Mapping[int, str]) -> None:
        self.controls = controls
        self.start: int | None = None  # a token that goes before any text, as stock puts it, whatever the library says
        self._texts = sorted(controls.values(), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")
        # Digits, since they pass unchanged through a template's filters and a tokenizer's normalizer.
        self._secret = str(secrets.randbits(128))
        self._quoted = re.compile(rf"{self._secret}-(\d+)-")

    def quote(self, text: str) -> str:
        """Hides the text of control tokens in such a way that `encode` spells it out as ordinary text."""
        return self._control_text.sub(lambda match: f"{self._secret}-{self._texts.index(match[0])}-", text)

    def without_controls(self, text: str) -> str:
        return self._control_text.sub("", text)

    def unquote(self, text: str) -> str:
        return self._quoted.sub(lambda match: self._texts[int(match[1])], text)

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        """`add_start` adds what the tokenizer puts around any text, such as a start token."""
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
        text = self._control_text.sub(lambda match: self._alias(match[0]), text)
        return start + self._encode(self.unquote(text), add_start, aliased=True)

    def decode(self, tokens: Sequence[int], *, with_controls: bool = False) -> str:
        raise NotImplementedError

    def spelling(self, token: int) -> str:
        return self.controls.get(token) or self.decode([token])

    def has_text(self, token: int) -> bool:
        """False for control tokens, and for the spare rows of a padded vocabulary."""
        raise NotImplementedError

    def json_for_grammars(self) -> str:
        """llguidance would tokenize forced text that spells a control token as that token, so none has its name."""
        raise NotImplementedError

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        """If `aliased`, control tokens are known only by their aliases.

        Encoding the pieces between control tokens one by one would put a leading space on each, in some tokenizers.
        """
        raise NotImplementedError

    def _alias(self, control: str) -> str:
        return f"{self._secret}+{self._texts.index(control)}+"


class JsonTokenizer(Tokenizer):
    """From a tokenizer.json."""

    def __init__(self, description: bytes) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(description)
        self._special = {id_: t for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        super().__init__({id_: token.content for id_, token in self._special.items()})

    def decode(self, tokens: Sequence[int], *, with_controls: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not with_controls)

    def json_for_grammars(self) -> str:
        """llguidance takes any added token in angle brackets for a control token."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        names = {token.content for token in added if token.special or re.fullmatch("<.*>", token.content)}
        spelled = "|".join(re.escape(json.dumps(name, ensure_ascii=False)) for name in names) or "(?!)"
        return re.sub(spelled, lambda name: f'"<{self._secret}{name[0][1:-1]}>"', self._tokenizer.to_str())

    def has_text(self, token: int) -> bool:
        return token not in self.controls and self._tokenizer.id_to_token(token) is not None

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        if not aliased:
            return self._tokenizer.encode(text, add_special_tokens=add_start).ids
        tokenizer, real_ids = self._aliased
        return [real_ids.get(id_, id_) for id_ in tokenizer.encode(text, add_special_tokens=add_start).ids]

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """Also the real id of each alias."""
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
