"""Heads go into bundles and out again, and bad ones are refused."""

import dataclasses
import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors

import litert_executor as lx
from converters import convert, head_selection
from converters.packing import pack
from converters.packing.pack import unpack
from converters.reports import Reports
from drafters import head_file
from drafters.head_file import HeadFile
from tests import heads, surgery
from tests.command import refusal, run
from tests.tiny import STORED, random_tokens


def checksums(path):
    return {name: section.checksum for name, section in lx.Bundle.open(path).sections.items()}


def test_head_is_removed_and_added_in_place_without_the_checkpoint(grouped, tmp_path):
    bundle = shutil.copy(grouped.bundle, tmp_path / "m.litertlm")
    assert "with no MTP head" in run("convert", bundle, "--mtp", "none", "-o", bundle)[1]
    before, without = checksums(grouped.bundle), checksums(bundle)
    changed = {name for name in before if without.get(name) != before[name]}
    assert changed == {"tf_lite_mtp_drafter", "tf_lite_mtp_aux", "litert_executor_manifest"}
    assert "train-drafter" in refusal("generate", bundle, "hi", "--drafter", "mtp")
    assert "Give --mtp" in refusal("convert", bundle, "-o", bundle)

    _, err = run("convert", bundle, "--mtp", grouped.head, "-o", bundle)
    assert "exporting the decoder" not in err
    assert checksums(bundle).items() >= {(name, before[name]) for name in before.keys() - changed}
    assert json.loads(run("inspect", bundle, "--json")[0])["mtp"]
    with lx.load(bundle) as llm, lx.load(grouped.bundle) as first:
        ours, theirs = (
            model.generate(random_tokens(8), drafter="mtp", width=4, max_tokens=40) for model in (llm, first)
        )
    assert (ours.tokens, ours.stats.acceptance_by_depth) == (theirs.tokens, theirs.stats.acceptance_by_depth)


def test_bundle_without_a_head_decodes_and_benches_with_the_other_drafters(tmp_path):
    with lx.load(STORED / "format_1.litertlm") as llm:
        with pytest.raises(lx.Error, match=r"no MTP head.*train-drafter.*--mtp"):
            llm.stream([5], drafter="mtp")
        stats = llm.generate([5, 6] * 4, max_tokens=40, width=4, ignore_eos=True).stats
        assert list(stats.acceptance_by_drafter) == ["context", "recycled"]
    (tmp_path / "p").write_text('{"prompt": "a"}')
    report = json.loads(run("bench", STORED / "format_1.litertlm", "--prompts", tmp_path / "p", "--json")[0])
    assert list(report["overall"]) == ["none", "auto", "context", "lookahead"]


@pytest.mark.parametrize("source", ["bundle", "checkpoint"])
def test_head_of_another_shape_is_refused(converted, tmp_path, source):
    arguments = [getattr(converted["grouped"], source), "--mtp", converted["sharp"].head, "-o", tmp_path / "m.litertlm"]
    assert "made for sharp, and does not fit grouped: it reads a cache of 1 KV heads" in refusal("convert", *arguments)
    assert not list(tmp_path.iterdir())


class _Bomb:
    def __reduce__(self):
        return exit, (9,)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-500] + bytes([data[-500] ^ 1]) + data[-499:], "fails its checksum"),
        (lambda data: data.replace(b'group\\": 1', b'group\\": 2'), "fails its checksum"),
        (lambda data: pickle.dumps(_Bomb()), "Pickles are never read"),
    ],
)
def test_damaged_head_is_refused(grouped, tmp_path, spoil, cause):
    (tmp_path / "h").write_bytes(spoil(grouped.head.read_bytes()))
    assert cause in refusal("convert", grouped.checkpoint, "--mtp", tmp_path / "h", "-o", tmp_path / "m.litertlm")


def test_other_mistakes_with_mtp_are_named(grouped, tmp_path):
    def message(source, head, *flags):
        return refusal("convert", source, "--mtp", head, "-o", tmp_path / "m.litertlm", *flags)

    assert "no head file" in message(grouped.checkpoint, tmp_path / "missing")
    assert "not an MTP head" in message(grouped.checkpoint, grouped.checkpoint / "model.safetensors")
    assert "--context cannot be changed in a bundle" in message(grouped.bundle, grouped.head, "--context", 64)
    assert "an input" in message(grouped.bundle, grouped.head, "-o", grouped.head)


def test_converter_reads_heads_beside_an_apps_own_drafters_module(grouped, tmp_path, monkeypatch):
    (tmp_path / "drafters.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(lx.ConversionError, match="not an MTP head"):  # only our `drafters` can tell
        lx.convert(grouped.bundle, "m.litertlm", mtp=grouped.checkpoint / "model.safetensors")


def test_head_of_a_later_format_says_to_upgrade(grouped, tmp_path, monkeypatch):
    head = HeadFile.read(grouped.head)
    with monkeypatch.context() as patch:
        patch.setattr(head_file, "FORMAT_VERSION", 3)
        head.write(tmp_path / "h")
    with pytest.raises(lx.Error, match=r"format version 3.*Upgrade"):
        HeadFile.read(tmp_path / "h")


@pytest.mark.parametrize("lost", ["tf_lite_mtp_drafter", "tf_lite_mtp_aux"])
@pytest.mark.parametrize("listed", [True, False])
def test_bundle_with_only_one_mtp_section_is_refused(grouped, tmp_path, lost, listed):
    bundle = lx.Bundle.open(grouped.bundle)
    graphs = {name: tmp_path / f"{name}.tflite" for name in bundle.graphs() if name != lost}
    for name, path in graphs.items():
        bundle.extract(name, path)
    manifest = bundle.manifest() if listed else dataclasses.replace(bundle.manifest(), mtp_tokens=None)
    pack.pack({name: bundle.read(name) for name in ("llm_metadata", "hf_tokenizer")}, manifest, graphs, tmp_path / "m")
    with pytest.raises(lx.Error, match=f"incomplete.* no {lost}"):
        lx.load(tmp_path / "m")


def test_shipped_heads_are_whole_and_small_and_go_by_their_models_names():
    for path in head_file._SHIPPED_FOLDER.glob("*.safetensors"):
        head = HeadFile.read(path)
        assert path.stat().st_size < 10e6 and head.source.endswith(f"/{path.stem}")
        assert head_file.shipped_head(head.fingerprint).source == head_file.find_head(head.source).source == head.source
    assert head_file.shipped_head("0" * 32) is None


@pytest.mark.parametrize(
    ("fits", "is_given", "said"), [(True, False, "note"), (False, True, "warning"), (False, False, "left out")]
)
def test_head_of_other_weights_is_measured_and_a_shipped_one_must_pay(
    grouped, tmp_path, monkeypatch, fits, is_given, said
):
    """The bundle only claims other weights. Its model is the head's own, or else the head is random."""
    bundle = lx.Bundle.open(surgery.changed(grouped.bundle, tmp_path, lambda graphs: None, fingerprint="other"))
    head = HeadFile.read(grouped.head if fits else heads.save_random_head(grouped.checkpoint, tmp_path / "random"))
    monkeypatch.setattr(convert, "LEAST_TOKENS_PER_PASS", 1.1)
    monkeypatch.setattr(head_selection, "shipped_heads", lambda: [head])
    reports = io.StringIO()
    job = convert.Job(tmp_path / "output", head if is_given else None, [], Reports(reports))
    contents = convert._Contents(bundle.texts(), bundle.manifest(), unpack(bundle, bundle.graphs(), tmp_path))
    chosen = head if is_given else head_selection.default_head(heads.opened(grouped.checkpoint), pytest.fail)
    convert._set_head(contents, chosen, job.reports)
    convert._pack(contents, chosen, job)
    last = reports.getvalue().splitlines()[-1]
    assert said in last and "tokens a pass" in last
    assert lx.Bundle.open(job.output).has_head == (said != "left out")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_head_still_goes_into_a_stored_bundle_and_drafts_as_it_did(tmp_path, version):
    """The expected probabilities were recorded by the release that wrote each head. Never write these heads again.

    That of format 2 has projections, grouped queries, and reads single KV heads.
    """
    head = STORED / f"head_format_{version}.safetensors"
    expected = json.loads(head.with_suffix(".json").read_text())
    run("convert", STORED / "format_1.litertlm", "--mtp", head, "-o", tmp_path / "m")
    with lx.load(tmp_path / "m") as llm:
        llm.executor.prefill(expected["tokens"][:-1])
        probabilities = np.bincount(*llm.executor.draft(expected["tokens"][-1], None)[:2])
    np.testing.assert_allclose(probabilities[expected["likeliest"]], expected["probabilities"], rtol=1e-2)


def test_head_is_written_again_with_the_metadata_of_format_2(tmp_path):
    def header(path):
        with safetensors.safe_open(path, "np") as file:
            return file.metadata()["litert_executor_mtp_head"]

    stored = STORED / "head_format_2.safetensors"
    HeadFile.read(stored).write(tmp_path / "head")
    assert header(tmp_path / "head") == header(stored)
