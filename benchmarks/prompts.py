"""Prompts as every engine gets them: as text, and as the same tokens."""

import bisect
from collections.abc import Sequence
from typing import Any

import litert_executor as lx
from litert_executor.api.loading import language_of

_FILLER = " The old ferry crosses the river twice a day, and the pilot writes down the height of the water each time."


class Requests:
    def __init__(self, bundle: lx.Bundle) -> None:
        language = language_of(bundle)
        self._tokenizer, self._template = language.tokenizer, language.template
        self._start = bundle.manifest().special_tokens.get("bos_token", "")  # LiteRT-LM puts it before any text
        self._stop_tokens = sorted(language.stop_tokens)

    def chat(self, text: str, temperature: float, max_tokens: int = 128) -> dict[str, Any]:
        text = self._template.render([{"role": "user", "content": text}]) if self._template else text
        return self._request(text, max_tokens, temperature, self._stop_tokens)

    def filler(self, count: int, max_tokens: int, opening: str) -> dict[str, Any]:
        """Of `count` tokens. No engine finds it in its cache unless an earlier one had the same `opening`."""
        text = self._cut(self._start + opening + _FILLER * (count // 10 + 1), count)
        return self._request(text, max_tokens, 0.0, [])

    def document(self, texts: Sequence[str], count: int) -> str:
        """The first text, after as much of the others as makes about `count` tokens."""
        if self._count(others := "\n\n".join(texts[1:])) < count:
            raise SystemExit(f"The prompts are too short to make a document of {count:,} tokens. Give longer ones.")
        return f"{self._cut(others, count - self._count(texts[0]))}\n\n{texts[0]}"

    def _request(self, text: str, max_tokens: int, temperature: float, stop_tokens: list[int]) -> dict[str, Any]:
        request = {"text": text, "tokens": self._tokenizer.encode(text, add_start=True), "stop_tokens": stop_tokens}
        return request | {"max_tokens": max_tokens, "temperature": temperature}

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_start=True))

    def _cut(self, text: str, count: int) -> str:
        """After the word that brings it to `count` tokens."""
        words = text.split(" ")
        kept = bisect.bisect_left(range(len(words)), count, key=lambda end: self._count(" ".join(words[:end])))
        return " ".join(words[:kept])
