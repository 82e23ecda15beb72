import contextlib
import json
import shutil

import litert_lm_builder as builder
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from tests.tiny import STORED


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"GGUF" + data, "not a .litertlm bundle"),
        (lambda data: data[:8] + b"\x09" + data[9:], "version 9"),
        (lambda data: data[:32] + b"\xff" * 64 + data[96:], "damaged"),
    ],
)
def test_broken_file_is_refused_with_the_cause(grouped, tmp_path, spoil, cause):
    (tmp_path / "m.litertlm").write_bytes(spoil(grouped.bundle.read_bytes()))
    with pytest.raises(lx.Error, match=cause):
        lx.load(tmp_path / "m.litertlm")


def test_missing_file_and_folder_are_refused(tmp_path):
    with pytest.raises(lx.Error, match="does not exist"):
        lx.load("missing.litertlm")
    with pytest.raises(lx.Error, match="not a file"):
        lx.Bundle.open(tmp_path)


def test_bundle_of_a_bare_graph_is_refused_for_what_it_lacks(grouped, tmp_path):
    lx.Bundle.open(grouped.bundle).extract("tf_lite_prefill_decode", tmp_path / "main.tflite")
    theirs = builder.LitertLmFileBuilder()
    theirs.add_tflite_model(str(tmp_path / "main.tflite"), builder.TfLiteModelType.PREFILL_DECODE)
    with (tmp_path / "m.litertlm").open("wb") as file:
        theirs.build(file)
    with pytest.raises(lx.Error, match="no hf_tokenizer or llm_metadata section"):
        lx.load(tmp_path / "m.litertlm")


def test_one_changed_bit_in_any_section_is_found(grouped, tmp_path, cache):
    lx.load(grouped.bundle).close()  # intact copies in the weight cache must not hide it
    for name, section in lx.Bundle.open(grouped.bundle).sections.items():
        data = bytearray(grouped.bundle.read_bytes())
        # The sections of the embedder and of the main model overlap, and the bit is to be in only one.
        data[section.begin + (0 if name == "tf_lite_embedder" else section.size - 1)] ^= 1
        (tmp_path / "m.litertlm").write_bytes(data)
        with pytest.raises(lx.Error, match=f"damaged: its {name} section"):
            lx.load(tmp_path / "m.litertlm")


def test_bundle_that_was_replaced_after_it_was_opened_is_not_called_damaged(converted, environment, tmp_path):
    bundle = lx.Bundle.open(shutil.copy(converted["grouped"].bundle, tmp_path))
    shutil.copy(converted["llama3"].bundle, bundle.path)
    with pytest.raises(lx.Error, match="replaced since it was opened"):
        lx.NpuExecutor(environment, bundle)


@given(changes=st.dictionaries(st.integers(0, 1100), st.integers(0, 255), min_size=1, max_size=3))
def test_damaged_header_is_refused_or_harmless(grouped, changes):
    data, path = bytearray(grouped.bundle.read_bytes()), grouped.bundle.with_name("fuzzed.litertlm")
    for index, value in changes.items():
        data[index] = value
    path.write_bytes(data)
    intact = lx.Bundle.open(grouped.bundle)
    with contextlib.suppress(lx.Error):
        bundle = lx.Bundle.open(path)
        assert all(bundle.read(name) == intact.read(name) for name in intact.sections)


def test_later_format_says_to_upgrade():
    with pytest.raises(lx.Error, match=r"format version 5.*Upgrade"):
        Manifest.from_bytes(b'{"format_version": 5}', "a.litertlm")


@pytest.mark.parametrize(("version", "drafter"), [(1, "context"), (2, "mtp"), (3, "mtp")])
def test_stored_bundle_still_gives_its_tokens(version, drafter):
    """The expected values were recorded from transformers. Never convert these bundles again."""
    expected = json.loads((STORED / f"format_{version}.json").read_text())
    with lx.load(STORED / f"format_{version}.litertlm") as llm:
        result = llm.generate(expected["prompt"], max_tokens=len(expected["tokens"]), drafter=drafter)
    assert (result.prompt_tokens, result.tokens, result.text) == (
        expected["prompt_tokens"],
        expected["tokens"],
        expected["text"],
    )


def test_stored_int4_bundle_with_overlapping_sections_gives_logits_near_transformers():
    """The expected values were recorded from transformers, in float. Never convert this bundle again."""
    bundle = lx.Bundle.open(STORED / "format_2_tied_int4.litertlm")
    expected = json.loads(bundle.path.with_suffix(".json").read_text())
    assert bundle.sections[contract.EMBEDDER].shared_size(bundle.sections[contract.MAIN])
    with lx.load(bundle.path) as llm:
        logits = llm.executor.prefill(expected["prompt_tokens"])
    assert np.corrcoef(logits, expected["logits"])[0, 1] > 0.9


@pytest.mark.parametrize("drafter", ["none", "mtp"])
def test_stored_bundle_with_the_optional_fields_gives_its_tokens_within_and_beyond_its_graphs(drafter):
    """A Phi-3 with 64 slots, a reduced head, and a longrope that switches after 128 tokens. Never convert it again.

    The expected values were recorded from transformers.
    """
    bundle = STORED / "format_2_longrope.litertlm"
    short, long = json.loads(bundle.with_suffix(".json").read_text())
    for expected, context, expected_context in ((short, None, 64), (long, 256, 256)):
        with lx.load(bundle, context=context) as llm:
            result = llm.generate(expected["prompt"], max_tokens=len(expected["tokens"]), drafter=drafter)
            assert llm.context == expected_context
        assert (result.prompt_tokens, result.tokens) == (expected["prompt_tokens"], expected["tokens"])
