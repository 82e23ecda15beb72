"""The names and shapes of LiteRT-LM's NPU layout, and of what we add to it. No other module spells them."""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from typing import TypeVar

_Port = TypeVar("_Port")
Shapes = Mapping[str, tuple[int, ...]]

# Sections that hold a graph.
MAIN = "tf_lite_prefill_decode"
EMBEDDER = "tf_lite_embedder"
AUX = "tf_lite_aux"
GRAPHS = (MAIN, EMBEDDER, AUX)  # in every bundle
PER_LAYER_EMBEDDER = "tf_lite_per_layer_embedder"  # for most models a stub for LiteRT-LM, which older bundles lack
MTP_DRAFTER = "tf_lite_mtp_drafter"
MTP_AUX = "tf_lite_mtp_aux"
MTP_GRAPHS = (MTP_DRAFTER, MTP_AUX)  # both or neither
ACCELERATED = (MAIN, MTP_DRAFTER)  # the others always run on the CPU

# Our names for the other sections.
METADATA = "llm_metadata"
EXECUTOR_METADATA = "executor_metadata"
TOKENIZER = "hf_tokenizer"
SENTENCEPIECE = "sentencepiece_tokenizer"  # in place of that, in some of LiteRT-LM's bundles
MANIFEST = "litert_executor_manifest"

# Inputs and outputs. T is the rows of a pass, S the cache slots, D the hidden size and H the head size.
TOKEN_IDS = "token_ids"  # [1, T]
EMBEDDINGS = "embeddings"  # [1, T, D]
PER_LAYER_EMBEDDINGS = "per_layer_embeddings"  # [1, T, layers, P]; a stub is [1, T, 1, 1], and never read
EMBEDDERS = {EMBEDDINGS: EMBEDDER, PER_LAYER_EMBEDDINGS: PER_LAYER_EMBEDDER}  # the section that gives each
INPUT_POS = "input_pos"  # [T]
COS = "pos_emb_cos"  # [1, T, 1, H]
SIN = "pos_emb_sin"
LOCAL_COS = "pos_emb_local_cos"  # for sliding layers that have a rope of their own
LOCAL_SIN = "pos_emb_local_sin"
ROPES = (COS, SIN, LOCAL_COS, LOCAL_SIN)
MASK = "mask_global"  # [1, 1, T, S + T], added to the attention scores
LOCAL_MASK = "mask_local"  # the same for sliding layers
MASKS = (MASK, LOCAL_MASK)
TIME_STEP = "time_step"  # a scalar: the number of cached tokens
INPUT_TOKENS = "input_tokens"  # [1, T]
VALID_MASK = "valid_mask"  # [1, T]
LAST_TOKEN_POS = "last_token_pos"  # [1]
LOGITS = "logits"  # [1, T, vocabulary], or one row for a chunk
ACTIVATIONS = "activations"  # [1, T, D], or one row for a chunk

# The drafter's step takes ACTIVATIONS [1, 1, 2D]: a token's embedding, then the activations that produced the token.
# A wide step has more rows there and in its outputs, one for each node of a tree. They share one row of rope and mask.
PROJECTED_ACTIVATIONS = "projected_activations"  # [1, 1, D]
DRAFT_LOGITS = "draft_logits"  # [1, 1, R + 1 + S]: R tokens of a reduced vocabulary, any other token, each slot's token
LITERT_LM_DRAFTER = "mtp_drafter"  # the signature that returns LOGITS instead, spread over the whole vocabulary
MTP_STAGES = ("rope", "mask")  # the signatures of MTP_AUX
LITERT_LM_TABLES = "tables_for_stock"  # a signature of a float PER_LAYER_EMBEDDER, whose int8 tables LiteRT-LM reads

# LiteRT-LM's -100 leaks once attention scores differ by about that much. With a score added, it must fit in float16.
MASKED = -3e4


class Role(enum.Enum):
    """What a signature of the main model is for."""

    PREFILL = "prefill"  # returns slices only; LiteRT-LM runs it
    CHUNK = "chunk"  # also scores the row at `last_token_pos`
    DECODE = "decode"  # scores its one row
    VERIFY = "verify"  # scores every row


@dataclasses.dataclass(frozen=True)
class Shape:
    """One signature of the main model."""

    role: Role
    rows: int
    slots: int


def cache_name(kind: str, layer: int) -> str:
    """The name of a cache's port. `kind` is "k", shaped [1, kv_heads, S, H], or "v", shaped [1, kv_heads, H, S]."""
    return f"kv_cache_{kind}_{layer}"


def slice_name(kind: str, layer: int) -> str:
    """The output that holds a pass's own keys or values: a cache's shape, with T for S."""
    return f"kv_slice_{kind}_{layer}"


def cache_parts(inputs: Container[str]) -> list[tuple[str, int]]:
    """The kind and layer of each cache that a signature reads."""
    layers = itertools.takewhile(lambda layer: cache_name("k", layer) in inputs, itertools.count())
    return [(kind, layer) for layer in layers for kind in "kv"]


def caches_among(inputs: Mapping[str, _Port]) -> list[_Port]:
    """Each layer's keys, and then its values."""
    return [inputs[cache_name(*part)] for part in cache_parts(inputs)]


def is_cache(port: str) -> bool:
    return port.startswith((cache_name("k", 0)[:-1], cache_name("v", 0)[:-1]))


def cache_of_slice(port: str) -> str | None:
    """The cache that a slice is written to. None for any other port."""
    prefix = slice_name("k", 0)[:-3]
    return cache_name("k", 0)[:-3] + port.removeprefix(prefix) if port.startswith(prefix) else None


def has_per_layer_embeddings(inputs: Shapes) -> bool:
    """Whether a signature takes real per-layer embeddings, and not the stub."""
    return PER_LAYER_EMBEDDINGS in inputs and tuple(inputs[PER_LAYER_EMBEDDINGS][2:]) != (1, 1)


def slot_axis(cache: Sequence[int], one_row: Sequence[int]) -> int | None:
    """The one axis, 2 or 3, on which a cache differs from decode's slice of it. Bundles for Qualcomm swap ours."""
    axes = [axis for axis in (2, 3) if [*cache[:axis], 1, *cache[axis + 1 :]] == list(one_row)]
    return axes[0] if len(cache) == 4 and len(axes) == 1 else None


def shape_of(inputs: Shapes, outputs: Container[str]) -> Shape:
    """Reads a main signature's role and size from its tensors, whatever its name."""
    rows, columns = inputs[MASK][-2:]
    if LOGITS not in outputs:
        role = Role.PREFILL
    elif LAST_TOKEN_POS in inputs:
        role = Role.CHUNK
    else:
        role = Role.DECODE if rows == 1 else Role.VERIFY
    return Shape(role, rows, columns - rows)


def shapes_to_run(shapes: Collection[Shape]) -> list[Shape]:
    """Chunks make LiteRT-LM's prefill needless. A cache size counts only if it has every pass that the context has."""
    if any(shape.role is Role.CHUNK for shape in shapes):
        shapes = [shape for shape in shapes if shape.role is not Role.PREFILL]
    passes = {size: {(s.role, s.rows) for s in shapes if s.slots == size} for size in {s.slots for s in shapes}}
    usual = passes[max(passes)]
    return [shape for shape in shapes if passes[shape.slots] >= usual and (shape.role, shape.rows) in usual]


def main_signature(shape: Shape, *, context: int, first_width: int) -> str:
    name = (
        shape.role.value if _is_unnumbered(shape.role, shape.rows, first_width) else f"{shape.role.value}_{shape.rows}"
    )
    return _for_cache(name, shape.slots, context)


def drafter_signature(rows: int, slots: int, *, context: int, reduced: bool) -> str:
    return _for_cache(LITERT_LM_DRAFTER + "_reduced" * reduced + (f"_{rows}" if rows > 1 else ""), slots, context)


def stage_signature(stage: str, role: Role, rows: int, *, first_width: int) -> str:
    """The signature that runs `stage` ("embedder", "rope", "mask" or "cache_update") for a main signature."""
    name = f"{Role.PREFILL.value if role is Role.CHUNK else role.value}_{stage}"
    return name if _is_unnumbered(role, rows, first_width) else f"{name}_{rows}"


def _for_cache(name: str, slots: int, context: int) -> str:
    """A signature's name for a cache size.

    Smaller caches end in `_ctxS`: LiteRT-LM would take `_cache_S` as its own, and want aux graphs for each.
    """
    return name if slots == context else f"{name}_ctx{slots}"


def _is_unnumbered(role: Role, rows: int, first_width: int) -> bool:
    """Whether a signature's name leaves out its rows. LiteRT-LM knows one verify width, under the bare name."""
    return role is Role.DECODE or (role is Role.VERIFY and rows == first_width)
