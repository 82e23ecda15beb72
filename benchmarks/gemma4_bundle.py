"""Writes a bundle with random weights in the geometry and the layout of Google's published Gemma 4 E2B.

LiteRT-LM's source and public descriptions of the file give the sections, signatures, ports, composites and the bits of
each matrix. The scales and the exact order of the small operators are ours.
"""

import dataclasses
import tempfile
from pathlib import Path

import litert_lm_builder
import numpy as np
import tokenizers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from benchmarks.gemma4_operators import Operators, RandomModel
from litert_executor.bundle import contract
from litert_executor.graph.writer import write_tflite

_SLOTS = 32003  # a placeholder
_VERIFY_ROWS = 4
_LOGIT_CAP = 30.0
_GELU = schema.GeluOptionsT(approximate=True)
_CACHE_SCALES = {"k": 0.006, "v": 0.047244}
_KEY_GAIN = 0.12  # of the keys' norm, since the scores are not scaled


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The defaults are E2B's."""

    vocabulary: int = 262_144
    hidden_size: int = 1536
    layers: int = 35
    cached_layers: int = 15  # the later ones read the last two of these caches
    period: int = 5  # each so many layers end with a global one
    heads: int = 8
    head_size: int = 256  # a global layer's is twice this
    window: int = 512
    mlp_size: int = 6144  # twice this, in int2, in a layer without a cache
    per_layer_size: int = 256
    drafter_size: int = 256
    drafter_mlp_size: int = 2048
    prefill_lengths: tuple[int, ...] = (128, 1024)

    def is_global(self, layer: int) -> bool:
        return (layer + 1) % self.period == 0

    def cache_of(self, layer: int) -> int:
        return layer if layer < self.cached_layers else self.cached_layers - (1 if self.is_global(layer) else 2)


def word(token: int) -> str:
    """The text of a token. Words are parted by spaces."""
    return f"w{token}"


def write_bundle(geometry: Geometry, path: Path) -> None:
    sections = {
        contract.MAIN: _main_model,
        contract.EMBEDDER: _embedder,
        contract.PER_LAYER_EMBEDDER: _per_layer_embedder,
        contract.MTP_DRAFTER: _drafter,
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        metadata = llm_metadata_pb2.LlmMetadata()
        metadata.stop_tokens.add().token_ids.ids.append(1)
        (folder / "metadata.pb").write_bytes(metadata.SerializeToString())
        words = {word(token): token for token in range(geometry.vocabulary)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, word(0)))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))

        bundle = litert_lm_builder.LitertLmFileBuilder().add_llm_metadata(str(folder / "metadata.pb"))
        bundle.add_hf_tokenizer(str(folder / "tokenizer.json"))
        for section, write in sections.items():
            weights = RandomModel()
            write(weights, geometry)
            write_tflite(weights.model, folder / section)
            bundle.add_tflite_model(str(folder / section), litert_lm_builder.TfLiteModelType(section))
        with (folder / "bundle").open("wb") as file:
            bundle.build(file)
        (folder / "bundle").replace(path)


def _embedder(weights: RandomModel, geometry: Geometry) -> None:
    ops = Operators(weights, "embedder")
    tokens = ops.input("token_ids", [1, 1], TensorType.INT32)
    embeddings = ops.lookup("table", tokens, geometry.vocabulary, geometry.hidden_size, bits=2)
    ops.graph.add_port("outputs", "embeddings", ops.reshape(embeddings, [1, 1, geometry.hidden_size]))


def _per_layer_embedder(weights: RandomModel, geometry: Geometry) -> None:
    ops = Operators(weights, "per_layer_embedder")
    tokens = ops.input("token_ids", [1, 1], TensorType.INT32)
    size = geometry.per_layer_size
    rows = [ops.lookup(f"table {layer}", tokens, geometry.vocabulary, size, bits=4) for layer in range(geometry.layers)]
    ops.graph.add_port("outputs", "embeddings", ops.reshape(ops.concatenate(rows, 0), [1, 1, geometry.layers, size]))


def _main_model(weights: RandomModel, geometry: Geometry) -> None:
    lengths = {f"prefill_{rows}": rows for rows in geometry.prefill_lengths}
    for name, rows in ({"decode": 1} | lengths | {"verify": _VERIFY_ROWS}).items():
        _write_main(Operators(weights, name), geometry, rows, is_prefill=name in lengths)


def _write_main(ops: Operators, geometry: Geometry, rows: int, *, is_prefill: bool) -> None:
    size = geometry.per_layer_size
    x = ops.input("embeddings", [1, rows, geometry.hidden_size])
    looked_up = ops.input("per_layer_embeddings", [1, rows, geometry.layers, size])
    blocks = _Blocks(ops, geometry, rows, range(geometry.cached_layers))
    projected = ops.reshape(ops.linear("per layer", x, geometry.layers * size, 8), ops.shape(looked_up))
    per_layer = ops.apply(Kind.MUL, ops.apply(Kind.ADD, ops.norm(projected), looked_up), ops.number(0.5**0.5))

    for layer in range(geometry.layers):
        name = f"layer {layer}"
        is_cached = layer < geometry.cached_layers
        normed = ops.norm(x)
        if is_cached:
            blocks.write_cache(name, normed, layer)
        if is_prefill and layer == geometry.cached_layers - 1:
            break
        x = blocks.add(x, blocks.attention(name, normed, geometry.cache_of(layer), geometry.heads, bits=4))
        mlp_size, bits = (geometry.mlp_size, 4) if is_cached else (2 * geometry.mlp_size, 2)
        x = blocks.add(x, blocks.mlp(name, ops.norm(x), mlp_size, bits))
        gate = ops.apply(Kind.GELU, ops.linear(f"{name} per-layer gate", x, size, 8), options=_GELU)
        own = ops.reshape(ops.narrow(per_layer, 2, layer, 1), [1, rows, size])
        x = blocks.add(x, ops.linear(f"{name} per-layer out", ops.apply(Kind.MUL, gate, own), geometry.hidden_size, 8))
        x = ops.apply(Kind.MUL, x, ops.number(0.8))

    for port, cache in blocks.caches.items():
        ops.graph.add_port("outputs", port, cache)
    if not is_prefill:
        x = ops.norm(x)
        logits = ops.linear("head", x, geometry.vocabulary, 2, is_static=False)
        squashed = ops.apply(Kind.TANH, ops.apply(Kind.MUL, logits, ops.number(1 / _LOGIT_CAP)))
        ops.graph.add_port("outputs", "logits", ops.apply(Kind.MUL, squashed, ops.number(_LOGIT_CAP)))
        ops.graph.add_port("outputs", "activations", x)


def _drafter(weights: RandomModel, geometry: Geometry) -> None:
    ops = Operators(weights, "mtp_drafter")
    local, full = geometry.cached_layers - 2, geometry.cached_layers - 1
    x = ops.linear("in", ops.input("activations", [1, 1, 2 * geometry.hidden_size]), geometry.drafter_size, 8)
    blocks = _Blocks(ops, geometry, 1, range(local, full + 1))
    for layer, cache in enumerate([local, local, local, full]):
        name = f"layer {layer}"
        x = blocks.add(x, blocks.attention(name, ops.norm(x), cache, geometry.heads // 2, bits=8))
        x = blocks.add(x, blocks.mlp(name, ops.norm(x), geometry.drafter_mlp_size, 4))
    x = ops.norm(x)
    ops.graph.add_port("outputs", "logits", ops.linear("head", x, geometry.vocabulary, 4, is_static=False))
    ops.graph.add_port("outputs", "projected_activations", ops.linear("out", x, geometry.hidden_size, 8))


class _Blocks:
    """The layers of one signature, with the inputs that they share: positions, masks and caches."""

    def __init__(self, ops: Operators, geometry: Geometry, rows: int, layers: range) -> None:
        self._ops = ops
        self._geometry = geometry
        self._rows = rows
        self._positions = ops.input("input_pos", [rows], TensorType.INT32)
        self._parameters = ops.input("param_tensor", [1, 1, 1, 7], TensorType.INT32)
        self.caches = {}
        for layer in layers:
            size = self._head_size(layer)
            for kind, shape in (("k", [1, 1, _SLOTS, size]), ("v", [1, 1, size, _SLOTS])):
                port = contract.cache_name(kind, layer)
                self.caches[port] = ops.input(port, shape, TensorType.INT8, _CACHE_SCALES[kind])

        column = ops.reshape(self._positions, [1, 1, rows, 1])
        slots = ops.constant(np.arange(_SLOTS, dtype=np.int32).reshape(1, 1, 1, -1))
        too_old = ops.apply(Kind.SUB, column, ops.constant(np.array([geometry.window], np.int32)))
        in_window = [ops.apply(Kind.GREATER_EQUAL, column, slots), ops.apply(Kind.LESS, too_old, slots)]
        # Both of these are by whether the layer is global.
        self._masks = {
            True: ops.input("mask", [1, 1, rows, _SLOTS], TensorType.BOOL),
            False: ops.apply(Kind.LOGICAL_AND, *in_window),
        }
        self._ropes = {True: self._rope(2 * geometry.head_size, 1e6), False: self._rope(geometry.head_size, 1e4)}

    def add(self, x: int, update: int) -> int:
        return self._ops.apply(Kind.ADD, x, self._ops.norm(update, 0.4))

    def write_cache(self, name: str, x: int, layer: int) -> None:
        ops = self._ops
        size = self._head_size(layer)
        keys, values = (
            ops.reshape(ops.linear(f"{name} {kind}", x, size, 4), [1, 1, self._rows, size]) for kind in "kv"
        )
        rows = [self._rotate(ops.norm(keys, _KEY_GAIN), layer), ops.norm(values)]
        ports = [contract.cache_name(kind, layer) for kind in "kv"]
        start = ops.narrow(self._positions, 0, 0, 1)
        updated = ops.update_caches(rows, [self.caches[port] for port in ports], start, self._parameters)
        self.caches.update(zip(ports, updated, strict=True))

    def attention(self, name: str, x: int, cache: int, heads: int, bits: int) -> int:
        ops = self._ops
        rows = self._rows
        size = self._head_size(cache)
        is_global = self._geometry.is_global(cache)
        keys, values = (self.caches[contract.cache_name(kind, cache)] for kind in "kv")
        queries = ops.norm(ops.reshape(ops.linear(f"{name} q", x, heads * size, bits), [1, rows, heads, size]))
        queries = ops.reshape(self._rotate(ops.transpose(queries, [0, 2, 1, 3]), cache), [1, 1, heads * rows, size])
        scores = ops.cache_matmul(queries, keys, self._parameters, is_global=is_global, is_src=False)
        scores = ops.reshape(scores, [1, heads, rows, _SLOTS])
        masked = ops.apply(Kind.SELECT_V2, self._masks[is_global], scores, ops.number(-1e4))
        weights = ops.apply(Kind.SOFTMAX, masked, options=schema.SoftmaxOptionsT(1.0))
        weights = ops.reshape(weights, [1, 1, heads * rows, _SLOTS])
        mixed = ops.cache_matmul(weights, values, self._parameters, is_global=is_global, is_src=True)
        by_row = ops.transpose(ops.reshape(mixed, [1, heads, rows, size]), [0, 2, 1, 3])
        return ops.linear(f"{name} o", ops.reshape(by_row, [1, rows, heads * size]), ops.shape(x)[-1], bits)

    def mlp(self, name: str, x: int, size: int, bits: int) -> int:
        ops = self._ops
        gate = ops.apply(Kind.GELU, ops.linear(f"{name} gate", x, size, bits), options=_GELU)
        gated = ops.apply(Kind.MUL, gate, ops.linear(f"{name} up", x, size, bits))
        return ops.linear(f"{name} down", gated, ops.shape(x)[-1], bits)

    def _head_size(self, layer: int) -> int:
        return self._geometry.head_size * (2 if self._geometry.is_global(layer) else 1)

    def _rope(self, size: int, base: float) -> tuple[int, int]:
        """The cosines and sines, [1, 1, rows, size / 2]."""
        ops = self._ops
        frequencies = ops.constant((base ** -np.linspace(0, 1, size // 2, endpoint=False)).astype(np.float32))
        positions = ops.convert(Kind.CAST, ops.reshape(self._positions, [1, 1, self._rows, 1]))
        angles = ops.apply(Kind.MUL, positions, frequencies)
        return ops.apply(Kind.COS, angles), ops.apply(Kind.SIN, angles)

    def _rotate(self, x: int, layer: int) -> int:
        ops = self._ops
        cos, sin = self._ropes[self._geometry.is_global(layer)]
        half = ops.shape(x)[-1] // 2
        first, second = (ops.narrow(x, 3, begin, half) for begin in (0, half))
        low = ops.apply(Kind.SUB, ops.apply(Kind.MUL, first, cos), ops.apply(Kind.MUL, second, sin))
        high = ops.apply(Kind.ADD, ops.apply(Kind.MUL, second, cos), ops.apply(Kind.MUL, first, sin))
        return ops.concatenate([low, high], 3)
