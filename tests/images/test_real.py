"""SmolVLM-256M with its real weights, in float."""

import subprocess
import sys

import pytest
import torch
import transformers

import litert_executor as lx
from benchmarks.images import drawn_picture
from tests.command import ROOT
from tests.images.models import asking

pytestmark = [pytest.mark.slow, pytest.mark.extended]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    shapes = {"context": 1024, "widths": [4], "prefill_lengths": [64], "cache_sizes": [1024]}
    return lx.convert(MODEL, tmp_path_factory.mktemp("real") / "model.litertlm", quantize="none", **shapes)


def test_prompt_and_answer_are_transformers_with_the_head_too(bundle):
    messages = asking("What is in this image?", drawn_picture(0))
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(MODEL).apply_chat_template(messages, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False, eos_token_id=[])[0].tolist()
    with lx.load(bundle) as llm:
        for drafter in ("none", "mtp"):
            result = llm.generate(messages, max_tokens=24, ignore_eos=True, drafter=drafter)
            assert result.prompt_tokens + result.tokens == expected


def test_example_describes_a_photo_and_fills_a_class(bundle, tmp_path):
    drawn_picture(0).save(tmp_path / "photo.jpg")
    example = [sys.executable, ROOT / "examples" / "photo_description.py", bundle, tmp_path / "photo.jpg"]
    out = subprocess.run(example, capture_output=True, text=True, check=True).stdout
    assert "blue" in out.lower() and "Scene(subject=" in out  # the sky
