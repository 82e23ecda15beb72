"""A saved conversation: one safetensors file, with the history in its metadata. See docs/conversations.md."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.recurrent import RecurrentState
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.session import Session
from litert_executor.errors import Error
from litert_executor.executor.batch import SequenceState
from litert_executor.images.files import ImageFile
from litert_executor.images.tokens import ImageToken, PromptImage
from litert_executor.store import storage
from litert_executor.store.storage import TensorFormat
from litert_executor.text.image_parts import image_parts, text_of
from litert_executor.text.messages import Messages
from litert_executor.text.tools import Tools

_LOGGER = logging.getLogger(__name__)
_FORMAT = TensorFormat("litert_executor_conversation", 1, "saved conversation", "save")
_AXES = {"k": (1, 0, 2), "v": (1, 2, 0)}  # from [tokens, kv_heads, head_size] to the axes of a bundle's cache
_ROPE_MARKS = "has_long_rope"  # [tokens, 1, 1]: whether each token has a longrope's long frequencies
_DRAFT_CACHE = "draft_cache_"  # and a number: a tensor of an imported drafter's cache, [tokens, kv_heads, head_size]
_IMAGE = "image_"  # and a number: the bytes of an image's file
_IMAGE_MARKS = "is_image_row"  # [tokens]
_SNAPSHOT = "state_after_"  # and a number of tokens: all of a hybrid's states, flattened and joined


@dataclasses.dataclass(frozen=True)
class Saved:
    messages: Messages
    tools: Tools | None
    drop_oldest: bool
    state: SequenceState | None

    def write(self, path: Path, engine: Engine) -> None:
        storage.check_writable(path)
        manifest = engine.manifest
        runner = engine.executor.runner
        state = self.state or runner.new_state()
        messages, images = _without_images(self.messages)
        fields = {
            "source": manifest.source,
            "fingerprint": manifest.fingerprint,
            "quantize": manifest.quantize,
            "cache_scales": manifest.cache_scales,
            "images": manifest.images if images else None,
            "drafter": _drafter_identity(manifest),
            "in_whole_chunks": state.repeatable_length - state.repeatable_length % runner.prefill_lengths[-1],
            **runner.cache_traits(),
            "messages": messages,
            "tools": self.tools,
            "drop_oldest": self.drop_oldest,
        }
        tensors: dict[str, NDArray[Any]] = {"tokens": np.array(state.tokens, np.int32), **images}
        if images:
            tensors[_IMAGE_MARKS] = np.array([isinstance(token, ImageToken) for token in state.tokens], np.uint8)
        if state.tokens:
            for index, part in enumerate(engine.exclusively(functools.partial(state.kv_cache.read, state.length))):
                kind = "kv"[index % 2]
                tensors[contract.cache_name(kind, index // 2)] = part.transpose(_AXES[kind])
            if state.draft_cache:
                parts = engine.exclusively(functools.partial(state.draft_cache.read, state.length))
                tensors |= {f"{_DRAFT_CACHE}{index}": part for index, part in enumerate(parts)}
            for snapshot in state.recurrent.for_next_turn() if state.recurrent else ():
                tensors[f"{_SNAPSHOT}{snapshot.length}"] = snapshot.numbers
            if runner.switching_rope:
                tensors[_ROPE_MARKS] = np.full((state.length, 1, 1), state.has_long_rope, np.uint8)
        _FORMAT.write(path, fields, tensors)

    @classmethod
    def read(cls, path: Path, engine: Engine) -> "Saved":
        fields, tensors = _FORMAT.read(path)
        manifest = engine.manifest
        if fields["fingerprint"] != manifest.fingerprint:
            raise Error(
                f"The conversation in {path} is from another model: {fields['source']}, with fingerprint "
                f"{fields['fingerprint'][:12]}, not {manifest.source}, with {manifest.fingerprint[:12]}. Load that one."
            )
        for part in image_parts(fields["messages"]):
            part["image"] = ImageFile.restored(tensors[part["image"]].data)
        state = _restored_state(path, fields, tensors, engine) if len(tensors["tokens"]) else None
        return cls(fields["messages"], fields["tools"], fields["drop_oldest"], state)


def is_saved_conversation(path: Path) -> bool:
    return _FORMAT.is_format_of(path)


def read_history(path: Path) -> tuple[Messages, Tools | None]:
    """A saved conversation's messages and tools, whichever model it is from. Images are left out."""
    fields, _ = _FORMAT.read(path)
    return [message | {"content": text_of(message["content"])} for message in fields["messages"]], fields["tools"]


def _without_images(messages: Messages) -> tuple[Messages, dict[str, NDArray[Any]]]:
    """A copy of the messages that names a tensor in place of each image's file, and those tensors."""
    named = copy.deepcopy(messages, {id(part["image"]): part["image"] for part in image_parts(messages)})
    tensors = {}
    for number, part in enumerate(image_parts(named)):
        tensors[f"{_IMAGE}{number}"] = np.frombuffer(part["image"], np.uint8)
        part["image"] = f"{_IMAGE}{number}"
    return named, tensors


def _tokens(fields: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]], engine: Engine) -> list[int]:
    """The cached tokens, with an `ImageToken` for each row of the history's images.

    If this bundle would tile the images differently, the list ends before the first image.
    """
    tokens: list[int] = tensors["tokens"].tolist()[: engine.executor.context]
    positions = np.flatnonzero(tensors.get(_IMAGE_MARKS, [])[: len(tokens)])
    settings = engine.language.images
    if not len(positions):
        return tokens
    if not settings or fields.get("images") != engine.manifest.images:  # they would be other rows
        return tokens[: positions[0]]
    images = [PromptImage(part["image"], settings) for part in image_parts(fields["messages"])]
    rows = (token for image in images for tile in range(len(image.tiles)) for token in image.tokens(tile))
    for position, token in zip(positions, rows, strict=False):
        tokens[position] = token
    last = tokens[-1]
    return tokens[: -1 - last.row] if isinstance(last, ImageToken) else tokens  # the context may have cut that tile


def _restored_state(
    path: Path, fields: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]], engine: Engine
) -> SequenceState | None:
    """The file's KV cache, if this model can go on from it."""
    manifest = engine.manifest
    traits = engine.executor.runner.cache_traits()
    is_coded_alike = (fields["quantize"], fields.get("cache_scales")) == (manifest.quantize, manifest.cache_scales)
    ropes = fields["rope"], traits["rope"]
    is_rope_alike = len(ropes[0]) == len(ropes[1]) and np.allclose(*ropes, rtol=1e-3, atol=1e-7)
    if not (is_coded_alike and is_rope_alike):
        _LOGGER.warning(
            "The conversation in %s was saved with another quantization or rope, so its next turn prefills anew.", path
        )
        return None
    tokens = _tokens(fields, tensors, engine)
    if not tokens:
        return None
    if traits["arithmetic"] not in (None, fields.get("arithmetic")):
        _LOGGER.warning(
            "The conversation in %s was saved on another processor, accelerator or release, which rounds "
            "differently. Its %d cached tokens are prefilled again now, so that its text stays the same.",
            path,
            len(tokens),
        )
        return _prefilled(tokens, engine)
    if _drafter_identity(manifest) not in (None, fields.get("drafter")):
        _LOGGER.warning(
            "The conversation in %s was saved without this bundle's drafter, which has a cache of its own. Its %d "
            "cached tokens are prefilled again now.",
            path,
            len(tokens),
        )
        return _prefilled(tokens, engine)

    keys_and_values = [
        tensors[contract.cache_name(kind, layer)].transpose(np.argsort(_AXES[kind]))[: len(tokens)]
        for kind, layer in contract.cache_parts(tensors)
    ]
    state = engine.executor.runner.new_state()
    engine.exclusively(functools.partial(state.kv_cache.write, 0, keys_and_values))
    if state.draft_cache:
        parts = [tensors[f"{_DRAFT_CACHE}{index}"][: len(tokens)] for index in range(len(state.draft_cache.pool.specs))]
        engine.exclusively(functools.partial(state.draft_cache.write, 0, parts))
    state.tokens = tokens
    state.has_long_rope = _ROPE_MARKS in tensors and bool(tensors[_ROPE_MARKS].all())
    if fields["prefill_shapes"] == traits["prefill_shapes"]:
        state.repeatable_length = min(fields["in_whole_chunks"], len(tokens))
    if state.recurrent:
        _restore_snapshots(path, state.recurrent, tensors)
        state.truncate(state.length)  # to a snapshot, if the context has cut the tokens
    return state


def _drafter_identity(manifest: Manifest) -> str | None:
    """Identifies a drafter that has a cache of its own."""
    return manifest.mtp_fingerprint if manifest.imported_drafter else None


def _prefilled(tokens: list[int], engine: Engine) -> SequenceState | None:
    session = Session()
    readers.result(engine, engine.request(tokens, GenerateOptions(max_tokens=1), session=session))
    return engine.exclusively(functools.partial(engine.cache.fork, session))


def _restore_snapshots(path: Path, recurrent: RecurrentState, tensors: Mapping[str, NDArray[Any]]) -> None:
    lengths = {f"{_SNAPSHOT}{length}": length for length in range(1, len(tensors["tokens"]) + 1)}
    snapshots = {name: tensor for name, tensor in tensors.items() if name.startswith(_SNAPSHOT)}
    expected = recurrent.layout.start.numbers
    for name, numbers in snapshots.items():
        if name not in lengths or (numbers.dtype, numbers.shape) != (expected.dtype, expected.shape):
            raise Error(f"The conversation in {path} is damaged: {name} is no state of this model. Use another copy.")
    recurrent.restore({length: snapshots[name] for name, length in lengths.items() if name in snapshots})
