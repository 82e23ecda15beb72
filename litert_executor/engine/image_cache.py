"""Keeps the embeddings of the latest images, for a prompt that has one of them after another text."""

import functools
from collections.abc import Callable, Iterable

from litert_executor.images.tokens import Embeddings, image_tokens

_IMAGES = 16  # SmolVLM-256M's take up to 2.5 MB each, and Gemma 3's about as much


class ImageCache:
    def __init__(self) -> None:
        # Threads share it without a lock, which an interrupt could leave held.
        self._by_digest: Callable[[bytes], Embeddings] = functools.lru_cache(_IMAGES)(lambda digest: {})

    def share(self, prompt: Iterable[int]) -> None:
        """Gives a prompt's images the embeddings of the same pixels, whether they exist or are yet to come."""
        for image in dict.fromkeys(token.image for token in image_tokens(prompt)):
            image.embeddings = self._by_digest(image.file.digest)
