"""Keeps the embeddings of the latest images, for a prompt that has one of them after another text."""

import collections
import threading
from collections.abc import Iterable

from litert_executor.images.tokens import Embeddings, image_tokens

_IMAGES = 16  # SmolVLM-256M's take up to 2.5 MB each, and Gemma 3's about as much


class ImageCache:
    def __init__(self) -> None:
        self._by_digest: collections.OrderedDict[bytes, Embeddings] = collections.OrderedDict()
        self._lock = threading.Lock()

    def share(self, prompt: Iterable[int]) -> None:
        """Gives a prompt's images the embeddings of the same pixels, whether they exist or are yet to come."""
        with self._lock:
            for image in dict.fromkeys(token.image for token in image_tokens(prompt)):
                image.embeddings = self._by_digest.setdefault(image.file.digest, image.embeddings)
                self._by_digest.move_to_end(image.file.digest)
                if len(self._by_digest) > _IMAGES:
                    self._by_digest.popitem(last=False)
