"""The names, shapes and limits of LiteRT-LM's NPU layout, and of what we add to it. No other module spells them.

A *section* is one part of the bundle's file. A *signature* is one entry point of a graph, with fixed shapes, and its
named inputs and outputs are its *ports*. A *slice* is the output that holds a pass's new keys or values. A
hybrid also has *states* of a fixed size: a convolution's *window* of its last inputs, or DeltaNet's *recurrence*.
"""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from typing import TypeVar

from litert_executor.bundle.manifest import LongRope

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
MTP_GRAPHS = (MTP_DRAFTER, MTP_AUX)  # both or neither, unless an imported drafter has no tables for MTP_AUX
ACCELERATED = (MAIN, MTP_DRAFTER)  # the sections that the accelerator runs for text
VISION_ENCODER = "tf_lite_vision_encoder"  # is loaded when the first image comes
ON_ACCELERATOR = (*ACCELERATED, VISION_ENCODER)  # the other sections always run on the CPU
VISION_ADAPTER = "tf_lite_vision_adapter"
END_OF_VISION = "tf_lite_end_of_vision"  # gives LiteRT-LM the embedding that closes an image
VISION_GRAPHS = (VISION_ENCODER, VISION_ADAPTER, END_OF_VISION)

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
# [1, T, 1, 1], in a model with one rope whose queries grow with their position. LiteRT-LM binds no other name.
QUERY_GAIN = LOCAL_COS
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

# An imported drafter has a KV cache of its own, which is computed from n of the main model's hidden states, the *taps*.
# Its step takes a row of rope and mask for each node, and its DRAFT_LOGITS are only those of its vocabulary.
TAPS = "kv_slice_c_taps"  # [1, T, n * D], from the main model. LiteRT-LM refuses an output of any other prefix.
TAPS_INPUT = "taps"  # the same, as the drafter takes them
FINAL_TAP = -1  # stands among the tapped layers for the hidden states after the final norm
PREVIOUS_ACTIVATIONS = "previous_activations"  # [1, 1, D]: a chained drafter's features of the token before the rows
ANCESTOR_SLOTS = 64  # follow the cached tokens in a chained drafter's cache, for the ancestors of a step's nodes

# The vision encoder takes one tile. Its FEATURES are the adapter's one input, whose one output is the rows' embeddings.
IMAGES = "images"  # [1, height, width, 3], or [1, patches, values of a patch]
PATCH_POSITIONS = "positions_xy"  # [1, patches, 2]: each patch's column and row, or -1 for padding
FEATURES = "features"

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
    """The role and size of one signature of the main model."""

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
    """The cache ports among `inputs`, in the order k0, v0, k1, v1, and so on."""
    return [inputs[cache_name(*part)] for part in cache_parts(inputs)]


def is_cache(port: str) -> bool:
    return port.startswith(("kv_cache_k_", "kv_cache_v_"))


def layer_of(port: str) -> int:
    """The layer of a cache or a slice."""
    return int(port.rpartition("_")[2])


def cache_of_slice(port: str) -> str | None:
    """The cache that a slice is written to. None for any other port."""
    return port.replace("kv_slice_", "kv_cache_", 1) if port.startswith(("kv_slice_k_", "kv_slice_v_")) else None


def state_name(number: int) -> str:
    """The input of a hybrid's state: a window [1, width - 1, channels], or a recurrence [1, heads, keys, values].

    The states are numbered in the order of the layers, and a recurrence follows the window of its own layer.
    """
    return f"kv_cache_c_{number}"


def next_state_name(number: int) -> str:
    """The output with the whole state after a chain. Only LiteRT-LM reads it, and copies it over the input."""
    return f"kv_slice_c_{number}"


def state_rows_name(number: int) -> str:
    """The output from which a commit replays the accepted rows. LiteRT-LM refuses an output of any other prefix."""
    return f"kv_slice_c_{number}_rows"


def state_rows_shape(state: Sequence[int], rows: int) -> tuple[int, ...]:
    """For a window, each row's input. For a recurrence, each row's key, its delta and the logarithm of its decay."""
    if is_window(state):
        return 1, rows, state[2]
    _, heads, key_size, value_size = state
    return 1, heads, rows, key_size + value_size + 1


def is_window(state: Sequence[int]) -> bool:
    """Whether a state of this shape is a convolution's window, and not a recurrence."""
    return len(state) == 3


def states_among(inputs: Mapping[str, _Port]) -> list[_Port]:
    """The state ports among `inputs`, in order."""
    return [inputs[name] for name in itertools.takewhile(inputs.__contains__, map(state_name, itertools.count()))]


def is_state(port: str) -> bool:
    return port.startswith("kv_cache_c_")


def is_for_commit(port: str) -> bool:
    """Whether an output is a slice, or holds something of a state."""
    return port.startswith("kv_slice_") and port != TAPS


def has_per_layer_embeddings(inputs: Shapes) -> bool:
    """Whether a signature takes real per-layer embeddings, and not the stub."""
    return PER_LAYER_EMBEDDINGS in inputs and tuple(inputs[PER_LAYER_EMBEDDINGS][2:]) != (1, 1)


def slot_axis(cache: Sequence[int], one_row: Sequence[int]) -> int | None:
    """The axis of a cache's slots, 2 or 3, found from the shape of decode's slice. None if the shapes do not fit.

    Bundles that LiteRT-LM exports for Qualcomm have these two axes the other way round.
    """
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
    """The signatures that the executor uses.

    Chunks replace LiteRT-LM's prefill. A smaller cache is used only if it has every pass that the largest has.
    """
    if any(shape.role is Role.CHUNK for shape in shapes):
        shapes = [shape for shape in shapes if shape.role is not Role.PREFILL]
    passes: dict[int, set[tuple[Role, int]]] = {}  # by slots
    for shape in shapes:
        passes.setdefault(shape.slots, set()).add((shape.role, shape.rows))
    required = passes[max(passes)]
    return [shape for shape in shapes if passes[shape.slots] >= required and (shape.role, shape.rows) in required]


def main_signature(shape: Shape, *, context: int, first_width: int) -> str:
    name = shape.role.value + _rows_suffix(shape.role, shape.rows, first_width)
    return name + _cache_suffix(shape.slots, context)


def drafter_signature(rows: int, slots: int, *, context: int, reduced: bool) -> str:
    name = f"{LITERT_LM_DRAFTER}_reduced" if reduced else LITERT_LM_DRAFTER
    rows_suffix = f"_{rows}" if rows > 1 else ""
    return name + rows_suffix + _cache_suffix(slots, context)


def imported_signature(job: str, rows: int, slots: int, *, context: int) -> str:
    """A signature of an imported drafter. `job` is "extend", "step", "block" or "markov"."""
    return f"{LITERT_LM_DRAFTER}_{job}_{rows}{_cache_suffix(slots, context)}"


def imported_slots(slots: int, *, is_block: bool) -> int:
    """The slots in an imported drafter's cache, beside a main cache of this size."""
    return slots if is_block else slots + ANCESTOR_SLOTS


def stage_signature(stage: str, role: Role, rows: int, *, first_width: int) -> str:
    """The signature that runs `stage` ("embedder", "rope", "mask" or "cache_update") for a main signature."""
    prefix = Role.PREFILL if role is Role.CHUNK else role
    return f"{prefix.value}_{stage}{_rows_suffix(role, rows, first_width)}"


def _rows_suffix(role: Role, rows: int, first_width: int) -> str:
    """The end of a name that gives the rows. LiteRT-LM knows one verify width, under the bare name."""
    is_bare = role is Role.DECODE or (role is Role.VERIFY and rows == first_width)
    return "" if is_bare else f"_{rows}"


def _cache_suffix(slots: int, context: int) -> str:
    """The end of a name that marks a smaller cache. For `_cache_S`, LiteRT-LM would want aux graphs of each size."""
    return "" if slots == context else f"_ctx{slots}"


def litert_lm_obstacle(context: int, head_size: int, longrope: LongRope | None = None) -> str | None:
    """Why LiteRT-LM would give wrong text from a bundle, if it would.

    Its NPU executor (0.18) guesses layouts from shapes, and fails silently where it guesses wrong.
    """
    if context % 64:
        return f"its masks need a context that is a multiple of 64, not {context:,}"
    if context <= head_size:
        return f"its cache update needs a context above the head size, {head_size}"
    if longrope and context > longrope["length"]:
        return (
            f"it cannot switch a longrope, so texts of up to {longrope['length']:,} tokens get the factors of longer "
            f"ones, unless --context is at most {longrope['length']}"
        )
    return None


def litert_lm_prefill_rows(
    longest: int, context: int, head_sizes: Collection[int], window: int | None, *, may_double: bool
) -> int:
    """A prefill length near `longest` that LiteRT-LM's NPU executor (0.18) can run.

    It must divide the context, because the cache update writes whole chunks. It must differ from every head size,
    because LiteRT-LM cannot tell which way round a square slice is. It must fit the sliding window, because the masks
    take all rows of a pass to be inside it.
    """
    should_double = may_double and longest in head_sizes and 2 * longest < context
    most = 2 * longest if should_double else longest
    most = min(most, window or most)
    fitting = [rows for rows in range(2, most + 1) if context % rows == 0 and rows not in head_sizes]
    return max(fitting, default=longest)
