"""The manifest: our own section of a bundle, for what LiteRT-LM's metadata has no field for."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from litert_executor.errors import BundleError

FORMAT_VERSION = 4
_STORED_AS = {"from_other_exporter": "is_foreign"}


class LongRope(TypedDict):
    """A rope that switches every position from `short` to `long` frequencies once a text exceeds `length` tokens."""

    length: int
    short: list[float]  # [head_size]
    long: list[float]  # [head_size]


class HubBase(TypedDict):
    """The checkpoint on the hub that a LoRA was merged into."""

    name: str
    revision: str | None  # as the adapter's config has it
    commit: str


class ImportedDrafter(TypedDict):
    """What the host must know of a drafter that reads the main model's taps, and has a KV cache of its own."""

    kind: str  # its name, such as "EAGLE-3"
    taps: list[int]  # the layers whose inputs it reads, or `contract.FINAL_TAP`
    frequencies: list[float]  # of its rope, [head_size]
    window: int  # the cached tokens that its sliding layers see, if it has any
    own_embedding_size: int  # 0 if it takes the main model's embeddings
    # These are 0 or empty for a chained drafter.
    block_size: int
    first_row: int  # the row of a block that predicts the token after the root
    mask_token: int  # fills a block after the root
    causal_masks: list[str]  # under which a block's row sees no later row
    markov_rank: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Stored as JSON. A reader ignores fields that it does not know, and gives missing ones their defaults."""

    source: str  # the checkpoint's name
    fingerprint: str  # of its weights, whatever their sharding
    quantize: str
    chat_template: str | None  # as the checkpoint has it
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    graphs: Sequence[str] = ()  # the sections with a graph, so that the loss of an optional one shows
    mtp_tokens: list[int] | None = None  # the reduced vocabulary of the MTP drafter, if it has one
    # Version 1 has none of these.
    mtp_fingerprint: str | None = None  # of the head's weights
    local_caches: Sequence[int] = ()  # the sliding layers among those with a cache
    cache_scales: str | None = None  # a hash of a quantized cache's scales
    soc: str | None = None  # the chip that it was compiled for
    from_other_exporter: bool = False  # if so, LiteRT-LM's metadata says how to treat text
    # Early bundles of version 2 lack these.
    revision: str | None = None  # the checkpoint's commit, if it came from the hub
    ties_scales: bool = False  # whether int16 attention covers one range for cached values and for the rows' own
    traffic: dict[str, dict[str, int]] | None = None  # the bytes that each signature moves and spills, by its compiler
    # If its compiled signatures share weights: the relative "path" and the "checksum" of its source bundle.
    shared_from: dict[str, str] | None = None
    base: HubBase | None = None
    # The length that the model was made for. Without it, the rope and window may be wrong beyond the graphs' slots.
    model_context: int | None = None
    default_context: int | None = None  # for `load`; without it, the graphs' slots
    longrope: LongRope | None = None
    float32_cache: bool = False  # whether its keys or values are out of float16's range
    litert_lm_caveats: Sequence[str] = ()  # what its chat template or widths keep from working in LiteRT-LM
    kept_integers: bool = False  # whether its matrices have the integers of a quantized checkpoint
    imported_drafter: ImportedDrafter | None = None  # from version 4
    int8_cache: bool = False  # whether the KV cache of a16w8 or a16w4 has 8 bits
    tiled_signatures: Sequence[str] = ()  # those that were compiled for Qualcomm with their masks added in parts
    images: dict[str, Any] | None = None  # the fields of `ImageSettings`, if the model takes images
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        stored = {_STORED_AS.get(name, name): value for name, value in dataclasses.asdict(self).items()}
        return json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, data: bytes, path: Path) -> "Manifest":
        stored = json.loads(data)
        version = stored["format_version"]
        if version > FORMAT_VERSION:
            raise BundleError(
                f"The bundle {path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade litert-executor.",
                path=path,
            )
        keys = {field.name: _STORED_AS.get(field.name, field.name) for field in dataclasses.fields(cls)}
        return cls(**{name: stored[key] for name, key in keys.items() if key in stored})
