"""An opened checkpoint: its spec, its mapped weights, its tokenizer and template, and transformers' model of it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import transformers
from torch import Tensor

from converters.checkpoint.files import loading
from converters.checkpoint.model import (
    apply_rope_divisors,
    empty_model,
    fitting,
    gguf_config,
    load_streamed,
    load_whole,
    read_config,
)
from converters.checkpoint.source import Source
from converters.checkpoint.text import Text
from converters.checkpoint.weights import (
    EMBEDDING,
    LM_HEAD,
    PER_LAYER_EMBEDDING,
    Weight,
    fingerprint_of,
    merge_adapter,
    read_gguf_weights,
    read_weights,
)
from converters.modeling.families import Family, family_of
from converters.modeling.geometry import Geometry
from converters.modeling.rope import Rope, longrope_of, ropes_of
from converters.modeling.spec import ModelSpec
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import LongRope, Manifest
from litert_executor.bundle.options import MAX_CONTEXT, MAX_DEFAULT_CONTEXT, MIN_CONTEXT, ConvertOptions


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: Source
    family: Family
    context: int  # the cache slots of the plain graphs
    spec: ModelSpec
    ropes: tuple[Rope, ...]  # a longrope has the frequencies of a text that fills the context
    longrope: LongRope | None
    weights: dict[str, Weight]
    model: Any  # transformers' text model, which computes in float32
    text: Text
    options: ConvertOptions | None = None  # of the conversion, if it is being converted

    @classmethod
    def open(cls, source: Source, context: int, *, whole: bool = False, grows: bool = False) -> Self:
        """Reads and checks a checkpoint.

        With `whole`, `model` holds a copy of the weights, and is quick to run many times. Otherwise it streams them.
        With `grows`, `spec` is also right for texts that are longer than `context`.
        """
        outer_config = gguf_config(source.gguf) if source.gguf else read_config(source.folder)
        config = outer_config.get_text_config()
        family = family_of(config.model_type, vars(config))
        family.correct_ropes(vars(config))
        is_multimodal = config is not outer_config
        if is_multimodal and not family.multimodal_caps_logits:
            config.final_logit_softcapping = None

        if source.gguf:
            weights = read_gguf_weights(source.gguf)
        else:
            weights = read_weights(source.folder, is_tied=outer_config.tie_word_embeddings, is_multimodal=is_multimodal)
        weights = {family.weight_name(name): weight for name, weight in weights.items()}
        if source.adapter:
            weights = merge_adapter(weights, source.adapter, family, is_multimodal=is_multimodal)
            config.vocab_size = len(weights[EMBEDDING].stored) if EMBEDDING in weights else 0  # it may add tokens

        with loading(f"The checkpoint in {source.path}"):
            spec = family.describe(config).for_context(MAX_CONTEXT if grows else context)
            longrope = longrope_of(config, spec)
        if longrope and context > longrope["length"]:
            config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]

        model = empty_model(family.classes[config.model_type], config, source.path)
        if source.gguf:
            apply_rope_divisors(model, source.gguf)
        weights = fitting(model, weights, source.adapter or source.path)
        load_weights = load_whole if whole else load_streamed
        load_weights(model, weights)

        generation_config = source.generation_config()
        if generation_config is None:
            generation_config = transformers.GenerationConfig.from_model_config(outer_config).to_dict()
        text = Text.load(source, generation_config.get("eos_token_id"))
        ropes = ropes_of(model.model.rotary_emb, spec)
        return cls(source, family, context, spec, ropes, longrope, weights, model, text)

    @functools.cached_property
    def geometry(self) -> Geometry:
        geometry = Geometry.of(self.spec, self.ropes)
        return geometry.with_ring(self.options) if self.options else geometry

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.weights, self.source.adapter or self.source.path)

    @property
    def has_tied_embeddings(self) -> bool:
        """Whether the LM head is the table of embeddings. Some checkpoints store it twice, and a LoRA can untie it."""
        table, head = self.weights[EMBEDDING], self.weights[LM_HEAD]
        return table is head or all(map(Tensor.equal, table.chunks(), head.chunks()))

    @property
    def model_context(self) -> int:
        """The context length that the model was trained for."""
        return self.model.config.max_position_embeddings

    def read(self, name: str) -> Tensor | None:
        """Returns a float32 copy of a weight by transformers' name, or None if there is no such weight."""
        return self.weights[name].rows() if name in self.weights else None

    def embed(self, port: str, tokens: Tensor) -> Tensor:
        """Returns the input `port` of a pass over these tokens [T]: their embeddings, or their per-layer ones."""
        if port == contract.EMBEDDINGS:
            return self.weights[EMBEDDING].rows(tokens)[None] * self.spec.embedding_factor
        rows = self.weights[PER_LAYER_EMBEDDING].rows(tokens) * self.spec.per_layer_size**0.5
        return rows.reshape(1, len(tokens), *self.geometry.per_layer)

    def manifest(self, name: str, options: ConvertOptions) -> Manifest:
        own_context = max(min(self.model_context, MAX_DEFAULT_CONTEXT), MIN_CONTEXT)
        return Manifest(
            name,
            self.fingerprint,
            options.quantize,
            self.text.chat_template,
            self.text.special_tokens(),
            local_caches=[layer for layer, cache in enumerate(self.geometry.caches) if cache.is_local],
            revision=self.source.revision,
            base=self.source.base,
            model_context=self.model_context,
            default_context=options.context or own_context,
            longrope=self.longrope,
            int8_cache=options.int8_cache,
        )

    def caveats(self) -> Iterator[str]:
        """Yields a warning for each kind of setting that the checkpoint has and a bundle does not apply."""
        ignored = self.source.ignored_settings()
        if self.source.gguf:
            ignored += self.source.gguf.unread_settings
        if ignored:
            holder = "GGUF file" if self.source.gguf else "checkpoint's generation_config.json"
            yield f"The {holder} sets {', '.join(ignored)}, which is not applied."
        unused = [name for name in self.family.ignored_options if getattr(self.model.config, name, None)]
        if unused:
            yield f"The checkpoint's config.json sets {', '.join(unused)}, which neither transformers nor we apply."
