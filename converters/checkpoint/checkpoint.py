"""An opened checkpoint: its spec, its mapped weights, its text, and transformers' model of it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor

from converters.checkpoint import model as models
from converters.checkpoint.source import Source
from converters.checkpoint.text import Text
from converters.checkpoint.weights import EMBEDDING, Weight, fingerprint_of, merged, read_weights
from converters.modeling.families import Family, family_of
from converters.modeling.geometry import Geometry
from converters.modeling.rope import Rope, ropes_of
from converters.modeling.spec import ModelSpec
from litert_executor.bundle.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: Source
    family: Family
    context: int  # the longest text that `spec` and `ropes` are right for
    spec: ModelSpec
    ropes: tuple[Rope, ...]
    weights: dict[str, Weight]
    model: Any  # the family's class for text, which computes in float32
    text: Text

    @classmethod
    def open(cls, source: Source, context: int, *, whole: bool = False) -> "Checkpoint":
        """Reads and checks a checkpoint.

        Only with `whole` does `model` hold a copy of the weights, which makes it quick to run many times.
        """
        outer = models.read_config(source.folder)
        family, config = family_of(outer.model_type), outer.get_text_config()
        is_multimodal = config is not outer
        if is_multimodal and not family.multimodal_caps_logits:
            config.final_logit_softcapping = None
        if context > _short_rope_limit(config):
            config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]

        weights = read_weights(source.folder, is_tied=outer.tie_word_embeddings, is_multimodal=is_multimodal)
        if source.adapter:
            weights = merged(weights, source.adapter, is_multimodal=is_multimodal)
            config.vocab_size = len(weights[EMBEDDING].stored) if EMBEDDING in weights else 0  # it may add tokens
        model = models.empty_model(family.classes[outer.model_type], config, source.folder)
        weights = models.fitting(model, weights, source.adapter or source.folder)
        (models.load_whole if whole else models.load_streamed)(model, weights)

        if (settings := source.generation_config()) is None:
            settings = transformers.GenerationConfig.from_model_config(outer).to_dict()
        spec, text = family.describe(config).within(context), Text.load(source, settings.get("eos_token_id"))
        return cls(source, family, context, spec, ropes_of(model.model.rotary_emb, spec), weights, model, text)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.spec, self.ropes)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.weights, self.source.adapter or self.source.folder)

    def read(self, name: str) -> Tensor | None:
        return self.weights[name].rows() if name in self.weights else None

    def manifest(self, name: str, quantize: str) -> Manifest:
        local = [layer for layer, cache in enumerate(self.geometry.caches) if cache.is_local]
        texts = self.text.chat_template, self.text.special_tokens()
        return Manifest(name, self.fingerprint, quantize, *texts, local_caches=local, revision=self.source.revision)

    def caveats(self) -> Iterator[str]:
        """Warnings of each way in which its text will differ from what a user of transformers expects."""
        config = self.model.config
        if self.context > config.max_position_embeddings:
            yield (
                f"The context is {self.context:,}, but the model was made for {config.max_position_embeddings:,} "
                "positions. Expect poor text beyond them."
            )
        if self.context > (limit := _short_rope_limit(config)):
            yield (
                f"With a context above {limit:,}, this model's rope has its factors for long texts at every position. "
                f"transformers takes others up to there, so shorter texts differ from its. --context {limit} does not."
            )
        if ignored := self.source.ignored_settings():
            yield f"The checkpoint's generation_config.json sets {', '.join(ignored)}, which is not applied."
        if unused := [name for name in self.family.unused if getattr(config, name, None)]:
            yield f"The checkpoint's config.json sets {', '.join(unused)}, which neither transformers nor we apply."


def _short_rope_limit(config: Any) -> float:
    """The longest context for longrope's short factors.

    Beyond it, longrope changes all frequencies, which a cache of fixed keys cannot follow.
    """
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else float("inf")
