"""An opened checkpoint: its spec, its mapped weights, its text, and transformers' model of it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor

from converters.checkpoint import model as models
from converters.checkpoint.files import loading
from converters.checkpoint.source import Source
from converters.checkpoint.text import Text
from converters.checkpoint.weights import EMBEDDING, Weight, fingerprint_of, merged, read_weights
from converters.modeling.families import Family, family_of
from converters.modeling.geometry import Geometry
from converters.modeling.rope import Rope, longrope_of, ropes_of
from converters.modeling.spec import ModelSpec
from litert_executor.bundle.manifest import LongRope, Manifest
from litert_executor.bundle.options import MAX_CONTEXT, MAX_DEFAULT_CONTEXT, MIN_CONTEXT, STATIC, ConvertOptions


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: Source
    family: Family
    context: int  # the slots of the plain graphs
    spec: ModelSpec
    ropes: tuple[Rope, ...]  # a longrope has the frequencies of a text that fills the context
    longrope: LongRope | None
    weights: dict[str, Weight]
    model: Any  # the family's class for text, which computes in float32
    text: Text

    @classmethod
    def open(cls, source: Source, context: int, *, whole: bool = False, grows: bool = False) -> "Checkpoint":
        """Reads and checks a checkpoint.

        With `grows`, `spec` is also right for texts that are longer than `context`.
        Only with `whole` does `model` hold a copy of the weights, which makes it quick to run many times.
        """
        outer = models.read_config(source.folder)
        family, config = family_of(outer.model_type), outer.get_text_config()
        is_multimodal = config is not outer
        if is_multimodal and not family.multimodal_caps_logits:
            config.final_logit_softcapping = None

        weights = read_weights(source.folder, is_tied=outer.tie_word_embeddings, is_multimodal=is_multimodal)
        if source.adapter:
            weights = merged(weights, source.adapter, is_multimodal=is_multimodal)
            config.vocab_size = len(weights[EMBEDDING].stored) if EMBEDDING in weights else 0  # it may add tokens
        with loading(f"The checkpoint in {source.folder}"):
            spec = family.describe(config).within(MAX_CONTEXT if grows else context)
            longrope = longrope_of(config, spec.layers[0].head_size)
        if longrope and context > longrope["length"]:
            config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
        model = models.empty_model(family.classes[outer.model_type], config, source.folder)
        weights = models.fitting(model, weights, source.adapter or source.folder)
        (models.load_whole if whole else models.load_streamed)(model, weights)

        if (settings := source.generation_config()) is None:
            settings = transformers.GenerationConfig.from_model_config(outer).to_dict()
        text = Text.load(source, settings.get("eos_token_id"))
        ropes = ropes_of(model.model.rotary_emb, spec)
        return cls(source, family, context, spec, ropes, longrope, weights, model, text)

    @classmethod
    def to_convert(cls, source: Source, options: ConvertOptions) -> "Checkpoint":
        """A bundle for an NPU always runs its plain graphs, so its context cannot grow."""
        return cls.open(source, options.graph_context, grows=options.quantize not in STATIC)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.spec, self.ropes)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.weights, self.source.adapter or self.source.folder)

    def read(self, name: str) -> Tensor | None:
        return self.weights[name].rows() if name in self.weights else None

    @property
    def model_context(self) -> int:
        """The length that the model was made for."""
        return self.model.config.max_position_embeddings

    def manifest(self, name: str, options: ConvertOptions) -> Manifest:
        local = [layer for layer, cache in enumerate(self.geometry.caches) if cache.is_local]
        own_context = max(min(self.model_context, MAX_DEFAULT_CONTEXT), MIN_CONTEXT)
        return Manifest(
            name,
            self.fingerprint,
            options.quantize,
            self.text.chat_template,
            self.text.special_tokens(),
            local_caches=local,
            revision=self.source.revision,
            base=self.source.base,
            model_context=self.model_context,
            default_context=options.context or own_context,
            longrope=self.longrope,
        )

    def caveats(self) -> Iterator[str]:
        """Warnings of each way in which its text will differ from what a user of transformers expects."""
        config = self.model.config
        if ignored := self.source.ignored_settings():
            yield f"The checkpoint's generation_config.json sets {', '.join(ignored)}, which is not applied."
        if unused := [name for name in self.family.unused if getattr(config, name, None)]:
            yield f"The checkpoint's config.json sets {', '.join(unused)}, which neither transformers nor we apply."
