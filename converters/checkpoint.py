"""Loads a checkpoint through transformers, which defines what its files mean."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from converters.families import Family, family_of
from converters.geometry import Geometry
from converters.source import first_line, model_type, processor_template
from drafters.errors import Error
from litert_executor.bundle.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    model: Any  # the family's class for text, in float32
    tokenizer: Any
    family: Family

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        family = family_of(kind := model_type(folder))
        with _loading(f"The tokenizer in {folder}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise Error(f"The tokenizer in {folder} has no tokenizer.json form, which a bundle needs. Add that file.")
        model = load_weights(folder, family.classes[kind])
        return cls(_text_part(model, family) if hasattr(model.model, "language_model") else model, tokenizer, family)

    def tokenizer_json(self) -> str:
        """The tokenizer as transformers runs it, which for some classes is not the one in tokenizer.json."""
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return json.dumps(description | {"truncation": None, "padding": None}, ensure_ascii=False)

    def chat_template(self) -> str | None:
        template = self.tokenizer.chat_template
        if isinstance(template, dict) and "default" not in template:
            raise Error(f"The checkpoint has chat templates {sorted(template)} but none named 'default'. Name one so.")
        return (template["default"] if isinstance(template, dict) else template) or None

    def special_tokens(self) -> dict[str, str]:
        return {name: text for name, text in self.tokenizer.special_tokens_map.items() if isinstance(text, str)}

    def start_token(self) -> int | None:
        """The token that the tokenizer puts before any text."""
        start = self.tokenizer.bos_token_id
        return start if self.tokenizer("")["input_ids"][:1] == [start] else None

    def stop_tokens(self) -> list[int]:
        """Those that end transformers' `generate` or, if there are none, the tokenizer's end token."""
        for tokens in (self.model.generation_config.eos_token_id, self.tokenizer.eos_token_id):
            if tokens is not None:
                return [tokens] if isinstance(tokens, int) else list(tokens)
        return []

    def manifest(self, name: str, quantize: str) -> Manifest:
        local = [layer for layer, cache in enumerate(Geometry.of(self.model).caches) if cache.is_local]
        texts = self.chat_template(), self.special_tokens()
        return Manifest(name, self.fingerprint(), quantize, *texts, local_caches=local)

    def fingerprint(self) -> str:
        return fingerprint_of(self.model)


def load_weights(folder: Path, class_name: str) -> Any:
    transformers.logging.disable_progress_bar()
    with _loading(f"The checkpoint in {folder}"):
        model, report = getattr(transformers, class_name).from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            attn_implementation="sdpa",  # config.json could name a kernel to download
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers would fill in random weights, or drop the extra ones, and go on.
    for kind in ("missing", "unexpected", "mismatched"):
        if names := sorted(key if isinstance(key, str) else key[0] for key in report[f"{kind}_keys"]):
            raise Error(
                f"The weights in {folder} do not fit its config.json: {len(names)} are {kind}, "
                f"the first being {names[0]}. Restore the checkpoint's own files."
            )
    for name, weight in model.named_parameters():
        if not all(part.isfinite() for part in weight.aminmax()):  # it makes no copy of a large table
            raise Error(f"The weight {name} in {folder} holds NaN or infinity. Restore the checkpoint.")
    return model.eval().requires_grad_(False)


def fingerprint_of(model: Any) -> str:
    digest = xxhash.xxh3_128()
    for name, weight in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(weight.contiguous().numpy())
    return digest.hexdigest()


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, safetensors and tokenizers share no exception type
        raise Error(f"{what} cannot be loaded ({first_line(error)}). Check its files.") from None


def _text_part(whole: Any, family: Family) -> Any:
    """Of a model that also takes images or audio."""
    config = whole.config.get_text_config()
    if not family.multimodal_caps_logits:
        config.final_logit_softcapping = None
    with torch.device("meta"):
        model = getattr(transformers, next(iter(family.classes.values())))(config)
    model.model, model.lm_head, model.generation_config = (
        whole.model.language_model,
        whole.lm_head,
        whole.generation_config,
    )
    return model.eval()
