"""Our bundles take images in LiteRT-LM, and bundles in its own form take them here. No picture needs resizing."""

import io

import litert_lm
import pytest

import litert_executor as lx
from tests import surgery
from tests.images.models import asking, picture
from tests.litert_lm_runtime import litert_lm_reply, npu_engine

pytestmark = pytest.mark.slow
SIZES = {"smolvlm": (16, 16), "gemma3": (32, 32), "gemma4": (120, 84)}


def replies_there(bundle, images):
    replies = []
    options = {"vision_backend": litert_lm.Backend.CPU(), "enable_benchmark": True, "cache_dir": ":nocache"}
    with npu_engine(bundle, **options) as engine:
        for image in images:
            image.save(content := io.BytesIO(), "PNG")
            message = litert_lm.Contents.of(litert_lm.Content.ImageBytes(content.getvalue()), "what?")
            replies.append(litert_lm_reply(engine, message, 6))
    return replies


def replies_here(bundle, images):
    with lx.load(bundle) as llm:
        results = [llm.generate(asking("what?", image), max_tokens=6) for image in images]
        return [(llm.detokenize(result.tokens), len(result.prompt_tokens)) for result in results]


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
def test_our_bundle_gives_the_same_text_there_but_for_tiles_and_the_mask(vision_models, tmp_path, name):
    bundle, images = vision_models(name).bundle, [picture(*SIZES[name], seed) for seed in range(3)]
    settings = lx.Bundle.open(bundle).manifest().images | {"tiling": "whole", "longest_edge": 0, "bidirectional": ""}
    alike = surgery.changed(bundle, tmp_path, lambda graphs: None, images=settings)
    expected = replies_there(bundle, images)
    assert replies_here(alike, images) == expected and len(set(expected)) > 1


@pytest.mark.parametrize("name", SIZES)
def test_vision_sections_run_by_their_metadata_alone_as_in_litert_lm(vision_models, tmp_path, name):
    bundle, images = vision_models(name).bundle, [picture(*SIZES[name], seed) for seed in range(3)]
    published = surgery.as_from_other_exporter(bundle, tmp_path, window=6 if name != "smolvlm" else None)
    expected = replies_there(bundle, images)
    assert replies_here(published, images) == expected and len(set(expected)) > 1
