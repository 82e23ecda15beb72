"""Chooses and loads a bundle's MTP head, and measures one that was trained for other weights."""

from collections.abc import Callable
from pathlib import Path

from converters.checkpoint import model as models
from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.files import CONFIG, read_json
from converters.checkpoint.source import find_drafter
from converters.checkpoint.weights import fingerprint_of, read_drafter_weights, read_weights
from converters.drafter_export import Assistant
from converters.importing.checkpoint import DraftCheckpoint
from converters.modeling.families import FULL, SLIDING, gemma4
from converters.modeling.geometry import Geometry
from converters.modeling.spec import ModelSpec
from drafters import gemma4_assistant, qwen3_5_mtp
from drafters.config import DraftConfig
from drafters.head_file import HeadFile, shipped_heads
from litert_executor.api.loading import load
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import STATIC
from litert_executor.errors import Error, OptionError
from litert_executor.store.prompt_files import BUILT_IN, read_prompts

LEAST_TOKENS_PER_PASS = 1.2  # below it, a head seldom pays for its steps
_ANSWER_TOKENS = 40

AnyHead = HeadFile | Assistant | DraftCheckpoint


def default_head(checkpoint: Checkpoint, warn: Callable[[str], None]) -> AnyHead | None:
    """The checkpoint's own MTP head, or else the shipped head for its weights, or else one for their shape."""
    folder = checkpoint.source.folder
    stored_config = {} if checkpoint.source.gguf else read_json(folder / CONFIG)
    try:
        config = DraftConfig.parse(stored_config)
        if config and read_drafter_weights(folder, qwen3_5_mtp.PREFIX):
            return DraftCheckpoint.open(folder, config, checkpoint)
    except Error as error:  # the model is no worse for it
        warn(f"The checkpoint's own MTP head is left out. {error}")
    geometry = checkpoint.geometry
    usable = [head for head in shipped_heads() if not _mismatch(head, geometry)]
    return max(usable, key=lambda head: head.fingerprint == checkpoint.fingerprint, default=None)


def load_head(
    given: HeadFile | Path, manifest: Manifest, geometry: Geometry, checkpoint: Checkpoint | None = None
) -> AnyHead:
    """Loads what `--mtp` names, and checks that the model can use it. A bundle as the source has no `checkpoint`."""
    if isinstance(given, Path):
        folder = find_drafter(str(given))
        config = DraftConfig.parse(read_json(folder / CONFIG))
        if config is None:
            return _load_assistant(folder, geometry, for_npu=manifest.quantize in STATIC)
        if checkpoint is None:
            raise Error(
                f"The {config.kind} drafter reads hidden states that the main model's graph must be made to return, "
                f"so it cannot be added to a bundle. Convert the checkpoint, {manifest.source}, with this --mtp."
            )
        return DraftCheckpoint.open(folder, config, checkpoint)
    mismatch = _mismatch(given, geometry)
    if mismatch:
        raise Error(
            f"The head was made for {given.source}, and does not fit {manifest.source}: {mismatch}. "
            "Carry it over with `litert-executor train-drafter CHECKPOINT --from HEAD`."
        )
    return given


def _mismatch(head: HeadFile, geometry: Geometry) -> str | None:
    caches = {
        layer: (cache.kv_heads, cache.head_size)
        for layer, cache in enumerate(geometry.caches)
        if not (cache.is_local and geometry.ring)  # the head attends to the whole text
    }
    return head.mismatch(geometry.hidden_size, geometry.vocabulary, caches)


def reduced_vocabulary(head: AnyHead | None) -> list[int] | None:
    if isinstance(head, HeadFile):
        return head.weights["tokens"].tolist()
    return head.tokens if isinstance(head, DraftCheckpoint) else None


def _load_assistant(folder: Path, main: Geometry, *, for_npu: bool) -> Assistant:
    config = models.read_config(folder)
    model = models.empty_model(gemma4_assistant.MODEL_CLASSES[config.model_type], config, folder)
    stored = read_weights(folder, is_tied=config.tie_word_embeddings, is_multimodal=False)
    weights = models.fitting(model, stored, folder)
    models.load_whole(model, weights)
    spec = gemma4.describe(model.model.config)
    mismatch = gemma4_assistant.mismatch(model, main.hidden_size, main.vocabulary) or _cache_mismatch(spec, main)
    if mismatch:
        raise Error(f"The assistant in {folder} was made for another model: {mismatch}. Use this model's own.")
    return Assistant(model, spec, main, fingerprint_of(weights, folder), for_npu=for_npu)


def _cache_mismatch(assistant: ModelSpec, main: Geometry) -> str | None:
    """Why an assistant's layers cannot attend to the main model's KV cache, or None if they can."""
    for layer in assistant.attention_layers.values():
        kind = SLIDING if layer.is_local else FULL
        source = main.last_cache(is_local=layer.is_local)
        if source is None:
            return f"it reads the cache of a {kind} layer, and this model has none"
        cache = main.caches[source]
        if layer.head_size != cache.head_size:
            return f"its {kind} head_dim is {layer.head_size}, and this model's is {cache.head_size}"
        if layer.kv_heads != cache.kv_heads:
            return f"its {kind} num_key_value_heads is {layer.kv_heads}, and this model's is {cache.kv_heads}"
    return None


def tokens_per_pass(bundle: Path) -> float:
    """Measures the bundle's head alone, at the narrowest width that drafts, on every other built-in prompt."""
    stats = []
    with load(bundle) as llm:
        width = llm.executor.widths[1]
        for prompt in read_prompts(str(BUILT_IN))[::2]:
            try:
                tokens = llm.tokenize(prompt.text)
            except OptionError:  # the chat template refuses a plain message
                tokens = llm.tokenize(prompt.text, raw=True)
            tokens = tokens[-llm.context // 2 :]
            stats.append(llm.generate(tokens, drafter="mtp", width=width, max_tokens=_ANSWER_TOKENS).stats)
    passes = sum(answer.decode_passes for answer in stats)
    return sum(answer.decode_tokens for answer in stats) / passes if passes else 1.0
