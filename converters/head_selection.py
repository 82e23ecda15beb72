"""Chooses a bundle's head, and measures one that was trained for other weights."""

from pathlib import Path

from converters.modeling.geometry import Geometry
from drafters.gemma4_assistant import Assistant
from drafters.head_file import HeadFile, shipped_heads
from litert_executor.api.loading import load
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import STATIC
from litert_executor.errors import Error, OptionError
from litert_executor.store.prompt_files import BUILT_IN, read_prompts

LEAST_TOKENS_PER_PASS = 1.2  # below it, a head seldom pays for its steps
_ANSWER_TOKENS = 40


def load_head(
    given: HeadFile | Path | None, manifest: Manifest, geometry: Geometry, *, shipped: bool
) -> HeadFile | Assistant | None:
    """The given head, if the model can use it.

    Otherwise, with `shipped`, the one that we ship for these weights or, failing that, for a model of their shape.
    """
    if isinstance(given, Path):
        return Assistant.load(given, geometry, for_npu=manifest.quantize in STATIC)
    caches = {layer: (cache.kv_heads, cache.head_size) for layer, cache in enumerate(geometry.caches)}
    if given and (misfit := given.misfit(geometry.hidden_size, geometry.vocabulary, caches)):
        raise Error(
            f"The head was made for {given.source}, and does not fit {manifest.source}: {misfit}. "
            "Carry it over with `litert-executor train-drafter CHECKPOINT --from HEAD`."
        )
    if given or not shipped:
        return given
    fitting = [head for head in shipped_heads() if not head.misfit(geometry.hidden_size, geometry.vocabulary, caches)]
    return max(fitting, key=lambda head: head.fingerprint == manifest.fingerprint, default=None)


def tokens_per_pass(bundle: Path) -> float:
    """What the bundle's head makes alone at the narrowest width, on every other built-in prompt."""
    tokens = passes = 0
    with load(bundle) as model:
        for prompt in read_prompts(str(BUILT_IN))[::2]:
            try:
                ids = model.tokenize(prompt.text)
            except OptionError:  # the chat template refuses a plain message
                ids = model.tokenize(prompt.text, raw=True)
            width, kept = model.executor.widths[1], ids[-model.context // 2 :]
            stats = model.generate(kept, drafter="mtp", width=width, max_tokens=_ANSWER_TOKENS).stats
            tokens, passes = tokens + stats.decode_tokens, passes + stats.decode_passes
    return tokens / passes if passes else 1.0
