"""A saved conversation: one safetensors file, with the history in its metadata. See docs/conversations.md."""

import dataclasses
import functools
import logging
from pathlib import Path

import numpy as np

from litert_executor.bundle import contract
from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.session import Session
from litert_executor.engine.snapshot import Snapshot
from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.store.tensor_file import TensorFormat
from litert_executor.text.messages import Messages
from litert_executor.text.tools import Tools

_LOGGER = logging.getLogger(__name__)
_FORMAT = TensorFormat("litert_executor_conversation", 1, "saved conversation", "save")
_AXES = {"k": (1, 0, 2), "v": (1, 2, 0)}  # from a snapshot's to those of a bundle's cache
_ROPE_MARKS = "has_long_rope"  # the tensor of a longrope's marks, which follow the layers' keys and values


@dataclasses.dataclass(frozen=True)
class Saved:
    messages: Messages
    tools: Tools | None
    drop_oldest: bool
    snapshot: Snapshot | None

    def write(self, path: Path, engine: Engine) -> None:
        storage.check_writable(path)
        manifest, snapshot = engine.manifest, self.snapshot or Snapshot([], [], 0, None)
        fields = {
            "source": manifest.source,
            "fingerprint": manifest.fingerprint,
            "quantize": manifest.quantize,
            "cache_scales": manifest.cache_scales,
            "in_whole_chunks": snapshot.in_whole_chunks,
            **engine.executor.traits(),
        }
        fields |= {"messages": self.messages, "tools": self.tools, "drop_oldest": self.drop_oldest}
        tensors = {"tokens": np.array(snapshot.tokens, np.int32)}
        entries = snapshot.entries()
        if len(entries) % 2:
            tensors[_ROPE_MARKS] = entries.pop()
        for index, part in enumerate(entries):
            kind = "kv"[index % 2]
            tensors[contract.cache_name(kind, index // 2)] = part.transpose(_AXES[kind])
        _FORMAT.write(path, fields, tensors)

    @classmethod
    def read(cls, path: Path, engine: Engine) -> "Saved":
        fields, tensors = _FORMAT.read(path)
        manifest, traits = engine.manifest, engine.executor.traits()
        if fields["fingerprint"] != manifest.fingerprint:
            raise Error(
                f"The conversation in {path} is from another model: {fields['source']}, with fingerprint "
                f"{fields['fingerprint'][:12]}, not {manifest.source}, with {manifest.fingerprint[:12]}. Load that one."
            )
        saved = cls(fields["messages"], fields["tools"], fields["drop_oldest"], None)
        if not len(tensors["tokens"]):
            return saved
        is_coded_alike = (fields["quantize"], fields.get("cache_scales")) == (manifest.quantize, manifest.cache_scales)
        ropes = fields["rope"], traits["rope"]
        is_rope_alike = len(ropes[0]) == len(ropes[1]) and np.allclose(*ropes, rtol=1e-3, atol=1e-7)
        if not (is_coded_alike and is_rope_alike):
            _LOGGER.warning(
                "The conversation in %s was saved with another quantization or rope, so its next turn prefills anew.",
                path,
            )
            return saved
        tokens = tensors["tokens"].tolist()[: engine.executor.context]
        if traits["arithmetic"] not in (None, fields.get("arithmetic")):
            _LOGGER.warning(
                "The conversation in %s was saved on another processor, accelerator or release, which rounds "
                "differently. Its %d cached tokens are prefilled again now, so that its text stays the same.",
                *(path, len(tokens)),
            )
            return dataclasses.replace(saved, snapshot=_prefilled(engine, tokens))
        like = engine.executor.empty_entries()
        entries = [
            tensors[contract.cache_name(kind, layer)].transpose(np.argsort(_AXES[kind]))
            for kind, layer in contract.cache_parts(tensors)
        ]
        if _ROPE_MARKS in tensors:
            entries.append(tensors[_ROPE_MARKS])
        in_whole_chunks = fields["in_whole_chunks"] if fields["prefill_shapes"] == traits["prefill_shapes"] else 0
        return dataclasses.replace(saved, snapshot=Snapshot.of(tokens, entries, like, in_whole_chunks))


def _prefilled(engine: Engine, tokens: list[int]) -> Snapshot | None:
    session = Session()
    readers.result(engine, engine.request(tokens, GenerateOptions(max_tokens=1), session=session))
    return engine.exclusively(functools.partial(engine.cache.snapshot, session))
