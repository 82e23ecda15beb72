"""A bundle's tokenizer, which can tell a template's control tokens from the same text in a user's message."""

import functools
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

import tokenizers

from drafters.errors import Error


class Tokenizer:
    def __init__(self, description: bytes) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(description)
        self._controls = {id_: t for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        self._texts = sorted((token.content for token in self._controls.values()), key=len, reverse=True)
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
            raise Error(
                f"The prompt is not valid Unicode: it holds {text[error.start]!r}. Check its encoding."
            ) from None
        if self._secret not in text:
            return self._tokenizer.encode(text, add_special_tokens=add_start).ids

        tokenizer, real_ids = self._aliased
        text = self._control_text.sub(lambda match: self._alias(match[0]), text)
        return [
            real_ids.get(id_, id_) for id_ in tokenizer.encode(self.unquote(text), add_special_tokens=add_start).ids
        ]

    def decode(self, tokens: Sequence[int], *, with_controls: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not with_controls)

    def json_for_grammars(self) -> str:
        """llguidance would tokenize forced text that spells a control token as that token, so here none has its name.

        It also takes any added token in angle brackets for one.
        """
        added = self._tokenizer.get_added_tokens_decoder().values()
        names = {token.content for token in added if token.special or re.fullmatch("<.*>", token.content)}
        spelled = "|".join(re.escape(json.dumps(name, ensure_ascii=False)) for name in names) or "(?!)"
        return re.sub(spelled, lambda name: f'"<{self._secret}{name[0][1:-1]}>"', self._tokenizer.to_str())

    def has_text(self, token: int) -> bool:
        """False for control tokens, and for the spare rows of a padded vocabulary."""
        return token not in self._controls and self._tokenizer.id_to_token(token) is not None

    def _alias(self, control: str) -> str:
        return f"{self._secret}+{self._texts.index(control)}+"

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens only by aliases, and the real id of each alias.

        Encoding the pieces between control tokens one by one would put a leading space on each, in some tokenizers.
        """
        tokenizer: Any = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        aliases = {
            id_: tokenizers.AddedToken(
                self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for id_, t in self._controls.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {tokenizer.token_to_id(alias.content): id_ for id_, alias in aliases.items()}
