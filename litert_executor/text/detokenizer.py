"""Turns tokens into text one at a time, never giving out half a character."""

from collections.abc import Mapping

from litert_executor.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what an unfinished character decodes to


class Detokenizer:
    """Decodes only a short window, so a token's cost does not grow with the text."""

    def __init__(
        self, tokenizer: Tokenizer, spelled: Mapping[int, str] | None = None, *, keeps_first_space: bool = False
    ) -> None:
        """Special tokens have no text, but for those that are `spelled`.

        Some tokenizers drop a space at the start of a text, though a prompt or a grammar may call for it.
        """
        self._tokenizer = tokenizer
        self._spelled = spelled or {}
        self._settled: list[int] = []  # the last finished tokens: a token's leading space depends on having some
        self._settled_text = ""
        self._open: list[int] = []
        self._given = 0  # characters of the open tokens' text that have gone out
        for token in tokenizer.encode("a", add_start=False) if keeps_first_space else ():
            self.add(token)

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._spelled:
            broken, self._open, self._given = self.finish(), [], 0
            return broken + self._spelled[token]
        if not self._tokenizer.has_text(token):
            return ""
        self._open.append(token)
        text = self._open_text()
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._given :]
        self._given += len(new)
        if whole == text:
            self._settled, self._open, self._given = self._open, [], 0
            self._settled_text = self._tokenizer.decode(self._settled)
        return new

    def finish(self) -> str:
        """What is left when no token will follow: replacement characters, if anything."""
        return self._open_text()[self._given :]

    def _open_text(self) -> str:
        text = self._tokenizer.decode(self._settled + self._open)
        if text.startswith(self._settled_text):
            return text[len(self._settled_text) :]
        return self._tokenizer.decode(self._open)  # with byte fallback, an open byte spoils the bytes before it
