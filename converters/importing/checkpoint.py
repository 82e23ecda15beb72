"""An imported drafter's checkpoint, opened and checked against the main model's."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.files import loading
from converters.checkpoint.weights import EMBEDDING, LM_HEAD, Weight, fingerprint_of, read_drafter_weights
from converters.modeling.families import SLIDING, llama, qwen3, qwen3_5
from converters.modeling.rope import Rope, ropes_of
from converters.modeling.spec import ModelSpec
from drafters import config as configs
from drafters import qwen3_5_mtp
from drafters.config import DraftConfig
from drafters.dflash import DFlash
from drafters.dspark import MARKOV_TABLE, DSpark
from drafters.eagle3 import Eagle3
from drafters.imported import Drafter, Shapes, Target
from litert_executor.bundle.manifest import ImportedDrafter
from litert_executor.errors import Error

_CLASSES: dict[str, type[Drafter]] = {
    configs.EAGLE_3: Eagle3,
    configs.DFLASH: DFlash,
    configs.DSPARK: DSpark,
    configs.QWEN_MTP: qwen3_5_mtp.Qwen35Mtp,
}
_OWN_EMBEDDING = "embed_tokens.weight"
_TOKEN_OFFSETS = "d2t"  # [draft vocabulary]: each token's id, less its place
_UNUSED = re.compile(r"t2d|verifier_.*|confidence_head\..*|.*rotary_emb\.inv_freq")
_COPY_TOLERANCE = 2**-7  # a copy of the main model's embeddings may have been rounded to bfloat16


@dataclasses.dataclass(frozen=True)
class DraftCheckpoint:
    drafter: Drafter
    spec: ModelSpec  # of its layers
    rope: Rope
    weights: Mapping[str, Weight]  # only its own
    tokens: list[int] | None  # its reduced vocabulary, if it has one
    lm_head: Weight  # its own or the main model's, with a row for each token of its vocabulary
    own_embeddings: Weight | None  # None if they are the main model's
    embedding_factor: float  # on the rows of the embedder that it uses
    own_fingerprint: str

    @classmethod
    def open(cls, folder: Path, config: DraftConfig, main: Checkpoint) -> Self:
        """Raises unless the drafter fits the main model, and its weights fit its config."""
        target = Target(len(main.spec.layers), main.spec.hidden_size, main.spec.vocabulary_size)
        _check_target(config, target, folder)
        kind = _CLASSES[config.kind]
        prefix = qwen3_5_mtp.PREFIX if config.kind == configs.QWEN_MTP and not config.is_speculators else ""
        stored = {_renamed(name, kind.RENAMED): weight for name, weight in read_drafter_weights(folder, prefix).items()}
        if not stored:
            raise Error(f"The checkpoint in {folder} has no {prefix}* weights. Use one that has kept its MTP head.")
        weights = {name: weight for name, weight in stored.items() if not _UNUSED.fullmatch(name)}
        with loading(f"The drafter in {folder}"):
            drafter = kind(config, target, weights)
            layer_config = _layer_config(config)
            spec = _describe(drafter, layer_config)
            rope = _rope(config, layer_config, spec)

        offsets = weights.pop(_TOKEN_OFFSETS, None)
        tokens = _reduced_vocabulary(offsets, target, folder) if offsets else None
        shapes = _shapes(drafter, spec, layer_config, len(tokens) if tokens else target.vocabulary_size)
        _check_weights(weights, shapes, folder)

        own_embeddings = weights.get(_OWN_EMBEDDING)
        if own_embeddings and _is_copy(own_embeddings, main.weights[EMBEDDING]):
            own_embeddings = None
        # Gemma's embedding module scales its rows. Its makers' drafters call that module, and speculators does not.
        takes_scaled = not config.is_speculators and hasattr(main.model.get_input_embeddings(), "embed_scale")
        factor = 1.0 if own_embeddings or takes_scaled else 1 / main.spec.embedding_factor
        lm_head = weights.get(LM_HEAD) or main.weights[LM_HEAD]
        if tokens and LM_HEAD not in weights:
            lm_head = Weight(lm_head.rows(torch.tensor(tokens)))
        return cls(
            drafter, spec, rope, weights, tokens, lm_head, own_embeddings, factor, fingerprint_of(stored, folder)
        )

    @property
    def markov_table(self) -> Weight | None:
        return self.weights.get(MARKOV_TABLE)

    def read(self, name: str) -> Tensor | None:
        """A float32 copy of a weight, by the name that it would have in a main model."""
        weight = self.weights.get(name.removeprefix("model."))
        return weight.rows() if weight else None

    def settings(self) -> ImportedDrafter:
        """Its entry in the manifest."""
        drafter = self.drafter
        block = drafter if isinstance(drafter, DFlash) else None
        window = self.spec.window or 0
        return ImportedDrafter(
            kind=drafter.config.kind,
            taps=drafter.taps,
            frequencies=self.rope.frequencies.tolist(),
            window=window if block else max(window - 1, 0),  # a chained drafter's window includes the step's own row
            own_embedding_size=self.spec.hidden_size if self.own_embeddings else 0,
            block_size=block.block_size if block else 0,
            first_row=block.first_row if block else 0,
            mask_token=block.mask_token if block else 0,
            causal_masks=block.causal_masks if block else [],
            markov_rank=drafter.markov_rank if isinstance(drafter, DSpark) else 0,
        )


def _renamed(name: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return name


def _check_target(config: DraftConfig, target: Target, folder: Path) -> None:
    sizes = {
        "hidden_size": (config.layers.get("hidden_size"), target.hidden_size),
        "vocab_size": (config.layers.get("vocab_size"), target.vocabulary_size),
        "target_hidden_size": (config.settings.get("target_hidden_size"), target.hidden_size),
        "num_target_layers": (config.settings.get("num_target_layers"), target.layer_count),
    }
    for name, (stated, actual) in sizes.items():
        if stated not in (None, actual):
            raise Error(
                f"The {config.kind} drafter in {folder} was made for another model: its {name} is {stated!r}, and "
                f"this model's is {actual}. Use this model's own."
            )


def _layer_config(config: DraftConfig) -> Any:
    """transformers' config of the drafter's layers, once it is known that we implement them."""
    fields = {name: value for name, value in config.layers.items() if name != "is_causal"}
    is_qwen = config.kind == configs.QWEN_MTP
    (qwen3_5 if is_qwen else qwen3).FAMILY.check_options(fields)
    return transformers.AutoConfig.for_model(**fields | ({"model_type": "qwen3_5_text"} if is_qwen else {}))


def _describe(drafter: Drafter, layer_config: Any) -> ModelSpec:
    window = drafter.config.layers.get("sliding_window")
    kinds = drafter.config.layers.get("layer_types") or [None] * drafter.layer_count
    gate = "channel" if drafter.HAS_GATED_ATTENTION else None
    layers = [
        llama.attention(layer_config, has_qk_norm=drafter.has_qk_norm, output_gate=gate, is_local=is_local)
        for is_local in (bool(window) and kinds[layer] == SLIDING for layer in range(drafter.layer_count))
    ]
    spec = dataclasses.replace(llama.describe(layer_config), layers=tuple(layers), norm_offset=drafter.NORM_OFFSET)
    return dataclasses.replace(spec, window=window if spec.is_local else None)


def _rope(config: DraftConfig, layer_config: Any, spec: ModelSpec) -> Rope:
    rotary_class = Qwen3_5TextRotaryEmbedding if config.kind == configs.QWEN_MTP else LlamaRotaryEmbedding
    (rope,) = ropes_of(rotary_class(layer_config), spec)
    if config.get("rope_is_neox_style", bool, config.get("is_neox_style", bool, True)):
        return rope
    return dataclasses.replace(rope, order=rope.order.reshape(-1, 2).T.flatten())  # neighbouring channels rotate


def _reduced_vocabulary(offsets: Weight, target: Target, folder: Path) -> list[int] | None:
    is_vector = offsets.stored.ndim == 1
    tokens = [place + int(offset) for place, offset in enumerate(offsets.rows().tolist())] if is_vector else []
    if not tokens or len(set(tokens)) < len(tokens) or not 0 <= min(tokens) <= max(tokens) < target.vocabulary_size:
        raise Error(
            f"The drafter in {folder} was made for another model: its {_TOKEN_OFFSETS} does not list distinct tokens "
            f"among this model's {target.vocabulary_size:,}. Use this model's own."
        )
    return None if tokens == list(range(target.vocabulary_size)) else tokens


def _shapes(drafter: Drafter, spec: ModelSpec, layer_config: Any, draft_vocabulary_size: int) -> Shapes:
    """Every weight that the checkpoint may have."""
    size = spec.hidden_size
    shapes = drafter.shapes(draft_vocabulary_size)
    shapes |= {_OWN_EMBEDDING: (spec.vocabulary_size, size), LM_HEAD: (draft_vocabulary_size, size)}
    if isinstance(drafter, DSpark) and drafter.markov_rank:
        shapes[MARKOV_TABLE] = (spec.vocabulary_size, drafter.markov_rank)
    for index in range(len(spec.layers)):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in _layer_shapes(drafter, spec, layer_config)}
    return shapes


def _layer_shapes(drafter: Drafter, spec: ModelSpec, layer_config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    layer = spec.attention_layers[0]
    size = spec.hidden_size
    kv_size = layer.kv_heads * layer.head_size
    matrices = {
        "self_attn.q_proj": (layer.mixed_size * (2 if layer.output_gate else 1), drafter.attention_input_size),
        "self_attn.k_proj": (kv_size, drafter.attention_input_size),
        "self_attn.v_proj": (kv_size, drafter.attention_input_size),
        "self_attn.o_proj": (size, layer.mixed_size),
        "mlp.gate_proj": (layer.mlp_size, size),
        "mlp.up_proj": (layer.mlp_size, size),
        "mlp.down_proj": (size, layer.mlp_size),
    }
    for module, shape in matrices.items():
        yield f"{module}.weight", shape
        if getattr(layer_config, "mlp_bias" if module.startswith("mlp") else "attention_bias", False):
            yield f"{module}.bias", shape[:1]
    yield "post_attention_layernorm.weight", (size,)
    if layer.has_qk_norm:
        yield from ((f"{module}.weight", (layer.head_size,)) for module in spec.names.qk_norms)


def _check_weights(weights: Mapping[str, Weight], shapes: Shapes, folder: Path) -> None:
    missing = shapes.keys() - weights.keys() - {_OWN_EMBEDDING, LM_HEAD}
    faults = [f"it lacks {name}" for name in sorted(missing)]
    for name, weight in sorted(weights.items()):
        if name not in shapes:
            faults.append(f"it has {name}, which belongs to no part that we know")
        elif tuple(weight.stored.shape) != shapes[name]:
            faults.append(f"its {name} is {list(weight.stored.shape)}, not {list(shapes[name])}")
    if faults:
        raise Error(
            f"The weights of the drafter in {folder} do not fit its config and this model: {faults[0]}. "
            "Restore its files, or use this model's own drafter."
        )


def _is_copy(own: Weight, original: Weight) -> bool:
    pairs = zip(own.chunks(), original.chunks(), strict=True)
    return all(torch.allclose(one, other, rtol=_COPY_TOLERANCE, atol=1e-7) for one, other in pairs)
