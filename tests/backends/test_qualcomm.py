"""Qualcomm's real compiler, and its emulator. `make test-chips` runs the tests that are marked `chips`."""

import io
import json
import os
import re
import shutil
import tempfile

import numpy as np
import pytest
import torch

import litert_executor as lx
from converters.packing import compilation
from converters.reports import Reports
from litert_executor.backends import chips
from litert_executor.backends.chips import Chip
from litert_executor.backends.qualcomm import emulator, sdk
from litert_executor.check.suite import CHECKS, CheckOptions, check_bundle
from litert_executor.graph import outline
from tests import command, families, surgery, tiny
from tests.catalogue import convert_in_process

EMULATOR = "npu-emulator"
GENERATIONS = ["SM8550", "SM8650", "SM8750", "SM8850"]  # Hexagon v73, v75, v79 and v81


@pytest.fixture(scope="module")
def shared(converted, tmp_path_factory):
    """The source, its build with shared weights, and the report."""
    folder = tmp_path_factory.mktemp("shared")
    source, compiled = shutil.copy(converted["grouped a16w8"].bundle, folder), folder / "npu.litertlm"
    out, _ = command.run("compile", source, "--soc", "SM8650", "-o", compiled, "--json")
    return source, compiled, json.loads(out)


def assert_near_transformers(model, bundle, least=0.99):
    """Through a chunk, a padded chunk, a tree and decode."""
    tokens = tiny.random_tokens(23)
    with lx.load(bundle, EMULATOR) as llm:
        found = [llm.executor.prefill(tokens[:20])]
        found.append(llm.executor.verify(lx.DraftTree([tokens[20], 7, tokens[21]], [-1, 0, 0])).logits[2])
        llm.executor.commit([0, 2])
        found.append(llm.executor.prefill(tokens[22:]))
        if llm.executor.has_drafter:
            result = llm.generate(tokens, max_tokens=4, drafter="mtp", ignore_eos=True)
            assert (len(result.tokens), result.stats.accelerator) == (4, EMULATOR)
    for logits, count in zip(found, (20, 22, 23), strict=True):
        assert np.corrcoef(logits, model.logits(tokens[:count]))[0, 1] > least


def test_report_has_every_signature_whole_with_its_traffic(shared):
    report = shared[2]
    assert all(not one["left_on_cpu"] for one in report["signatures"].values())
    assert report["memory_traffic"].keys() == report["spill"].keys() == report["signatures"].keys()
    weights, cache = 2 * 48 * (80 + 48 + 3 * 80) + 320 * 48, 2 * 2 * (2 * 64 * 8) * 2
    assert weights + cache < report["memory_traffic"]["decode"] < report["memory_traffic"]["chunk_16"]


def test_emulator_keeps_few_pieces_loaded_and_gives_the_same_results(converted, monkeypatch):
    loads = []
    load = emulator._session
    monkeypatch.setattr(emulator, "_session", lambda *arguments: loads.append(arguments[0]) or load(*arguments))
    model = converted["grouped a16w8 SM8650"]
    assert_near_transformers(model, model.bundle)
    with_room = len(loads)
    monkeypatch.setattr(emulator, "_MAX_LOADED_BYTES", 1)
    assert_near_transformers(model, model.bundle)
    assert len(loads) > 2 * with_room


def test_shared_weights_make_a_smaller_bundle(shared, converted):
    assert shared[1].stat().st_size < converted["grouped a16w8 SM8650"].bundle.stat().st_size - 3 * 40_000


def test_shared_build_runs_on_the_emulator_through_its_source_and_says_so(shared, grouped, cache, tmp_path):
    source, compiled, _ = shared
    generate = ["hi", "--accelerator", EMULATOR, "--max-tokens", 2]
    alone = shutil.copy(compiled, tmp_path)
    assert "is gone or has changed" in command.refusal("generate", alone, *generate)
    home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME")}
    text, err = command.run("generate", compiled, *generate, env=os.environ | home)
    assert text == command.run("generate", source, "hi", "--max-tokens", 2)[0]
    assert "on which the emulator crashes" in err and EMULATOR.upper() in err.splitlines()[-1]
    assert "LIBNATIVE" not in err
    assert not (tmp_path / "home").exists()  # onnxruntime's telemetry would keep its events there


@pytest.mark.parametrize(
    ("kind", "chip", "checks"),
    [
        ("grouped", "SM8650", CHECKS),
        ("gemma4", "SM8850", ["logits", "drafter"]),
        ("qwen3_5", "SM8650", ["logits", "drafter"]),
        *(pytest.param(kind, "SM8650", CHECKS, marks=pytest.mark.chips) for kind in ("gemma4", *families.HYBRIDS)),
        *(pytest.param("grouped", chip, CHECKS, marks=pytest.mark.chips) for chip in GENERATIONS if chip != "SM8650"),
    ],
)
def test_model_with_its_drafter_passes_the_checks(converted, environment, tmp_path, kind, chip, checks):
    golden, texts = tmp_path / "golden", ["Name three rivers, and say where each of them ends. " * 2]
    check_bundle(lx.Bundle.open(converted[kind].bundle), CheckOptions(golden, record=True), environment, texts)
    compiled = lx.Bundle.open(converted[f"{kind} a16w8 {chip}"].bundle)
    tolerance = 0.7 if kind == "gemma4" else None  # on the CPU too, this random model's int8 uses up the usual 0.5
    options = CheckOptions(golden, accelerator=EMULATOR, tolerance=tolerance, only=checks)
    report = check_bundle(compiled, options, environment, [])
    assert (report.failures, report.accelerator) == ([], EMULATOR)
    assert {"coverage", "logits", "drafter"} <= {case.check for case in report.cases if not case.skipped}


@pytest.mark.parametrize(
    ("name", "chip", "accelerator"),
    [pytest.param("gemma4 a16w8", "SM8650", EMULATOR, marks=pytest.mark.extended), ("gemma4", "intel-cpu", "npu")],
)
def test_large_model_is_compiled_in_parts(converted, tmp_path, monkeypatch, name, chip, accelerator):
    """The stand-in shows that LiteRT itself runs a joined graph. Later parts read the K/V slices of earlier ones."""
    model, chip, tokens = converted[name], Chip.named(chip), tiny.random_tokens(20)
    source = lx.Bundle.open(model.bundle)
    monkeypatch.setattr(compilation, "_PART_BYTES", {chip.vendor.name: source.sections[surgery.MAIN].size / 2.5})
    monkeypatch.setattr(tempfile, "tempdir", None)
    output = tmp_path / "npu.litertlm"
    compilation.compile_bundle(source, chip, None, output, Reports(io.StringIO()))
    assert outline.coverage(lx.Bundle.open(output))["decode"] == (3, {})
    with lx.load(output, accelerator) as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.98


def gemma3_with(tmp_path, name, factor, first=0, allow_inaccurate=False):
    """From the `first` layer on, the weights of that name are so many times as large."""
    model = tiny.Converted(families.save_checkpoint(tmp_path / "model", "gemma3"), tmp_path / "m.litertlm")
    for one in model.model.model.layers[first:]:
        one.get_parameter(name).mul_(factor)
    model.model.save_pretrained(model.checkpoint)
    return model, convert_in_process(model, "a16w8", allow_inaccurate=allow_inaccurate)


@pytest.mark.extended
def test_residual_stream_beyond_float16_is_brought_inside(tmp_path):
    model, reports = gemma3_with(tmp_path, "post_feedforward_layernorm.weight", 1e6)
    states = model.model(torch.tensor([tiny.random_tokens(20)]), output_hidden_states=True).hidden_states
    assert states[1].abs().max() > 4 * 65504 and "float16" not in reports
    command.run("compile", model.bundle, "--soc", "SM8850", "--no-weight-sharing", "-o", tmp_path / "npu.litertlm")
    assert_near_transformers(model, tmp_path / "npu.litertlm")


@pytest.mark.extended
def test_tensor_that_stays_beyond_float16_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.modeling.attention._HEADS_AT_ONCE", 1)  # so that a layer has several softmaxes
    place = "The first is the result of a FULLY_CONNECTED after the softmax of layer 1,"
    with pytest.raises(lx.Error, match=f"{place}.*--allow-inaccurate"):
        gemma3_with(tmp_path, "mlp.up_proj.weight", 1e6, first=1)
    assert place in gemma3_with(tmp_path, "mlp.up_proj.weight", 1e6, first=1, allow_inaccurate=True)[1]


def test_what_cannot_work_is_refused_before_the_work(converted, shared, tmp_path):
    source, compiled, _ = shared
    start, emulated = ["compile", source, "-o", tmp_path / "m.litertlm", "--soc"], ["--accelerator", EMULATOR]
    for arguments, cause in [
        ([*start, "SM8450"], "Hexagon v69, and the int16 attention of a16w8 needs v73"),
        ([*start, "SM8350"], "fails on every model"),
        ([*start, "intel-cpu", "--no-weight-sharing"], "only for Qualcomm's chips"),
        (["generate", source, "a", *emulated], "not compiled for a Qualcomm chip"),
        (["generate", converted["grouped compiled"].bundle, "a", *emulated], "not compiled for a Qualcomm chip"),
        (["generate", compiled, "a", "--accelerator", "npu"], "ask for 'npu-emulator'"),
        (["check", compiled, "--golden", tmp_path / "golden", "--latency", 2, *emulated], "say nothing of a chip's"),
    ]:
        assert cause in command.refusal(*arguments)
    assert not list(tmp_path.iterdir())


def test_missing_libraries_name_the_extra(monkeypatch, tmp_path):
    monkeypatch.setattr(sdk, "_WHEEL", "not_installed")
    with pytest.raises(lx.Error, match=r"\[qualcomm\] extra"):
        sdk.compiler_libraries(tmp_path)


def test_litert_whose_plugin_needs_a_later_sdk_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setattr(sdk, "IS_LITERT_2_3", False)
    with pytest.raises(lx.Error, match=r"needs a later QAIRT.*\[qualcomm\] extra"):
        sdk.compiler_libraries(tmp_path)


def test_only_the_recipes_for_an_npu_do_not_repeat_the_mask_for_a_kv_heads_three_query_heads(converted):
    repeated, broadcast = (lx.Bundle.open(converted[name].bundle) for name in ("grouped", "a16w8"))
    assert outline.mask_sizes(repeated, surgery.MAIN)["chunk_16"] == 3 * 16 * 128
    assert outline.mask_sizes(broadcast, surgery.MAIN)["chunk_16"] == 16 * (128 + 16)


def refused_for(chip, bundle, folder):
    output = folder / "npu.litertlm"
    message = command.refusal("compile", bundle, "--soc", chip, "-o", output)
    assert not output.exists() and "compiling" not in message
    return message


def assert_refused_at_load(bundle, folder, cause):
    """As a bundle that an earlier release compiled: nothing that is checked depends on the compiled pieces."""
    compiled = surgery.changed(bundle, folder, lambda graphs: None, soc="qualcomm-sm8850")
    for accelerator in ("npu", EMULATOR):
        with pytest.raises(lx.Error, match=cause):
            lx.load(compiled, accelerator)


def test_mask_beyond_a_mebibyte_is_refused_unless_it_is_added_in_parts(grouped, tmp_path):
    model = tiny.Converted(grouped.checkpoint, tmp_path / "long.litertlm")
    convert_in_process(model, "none", (8192, (4,), (64,), (8192,)))
    message = refused_for("SM8650", model.bundle, tmp_path)
    assert re.search("above 1 MiB.*--quantize a16w8", message)
    assert_refused_at_load(model.bundle, tmp_path, "above 1 MiB")


def test_compiled_bundle_names_the_signatures_whose_masks_may_have_any_size(shared, monkeypatch):
    bundle = lx.Bundle.open(shared[1])
    tiled = bundle.manifest().tiled_signatures
    assert tiled == ["chunk_16", "decode", "prefill_16", "verify"]
    monkeypatch.setattr(chips, "_QUALCOMM_MASK_BYTES", 200)  # the head's one row of 65 columns is within it
    chips.check_bundle(bundle, Chip.named("SM8650"), tiled)
    with pytest.raises(lx.Error, match="mask of verify"):
        chips.check_bundle(bundle, Chip.named("SM8650"), tiled[:-1])


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_bundle_from_before_the_mask_fitted_float16_is_refused(tmp_path, name):
    bundle, cause = tiny.STORED / f"{name}.litertlm", r"mask holds -1e\+09. Convert the checkpoint again"
    assert re.search(cause, refused_for("SM8850", bundle, tmp_path))
    assert_refused_at_load(bundle, tmp_path, cause)


def test_float_bundle_whose_norms_would_overflow_float16_is_refused(grouped, tmp_path):
    factor = np.float32(1e4)
    assert (factor * grouped.model.get_input_embeddings().weight.abs().amax(dim=1).min()) ** 2 > 65504

    def enlarge(graph):
        surgery.after_output(graph, "embeddings", surgery.OPERATOR.MUL, np.array([factor]))

    bundle = surgery.changed(grouped.bundle, tmp_path, surgery.in_signatures("", enlarge, "tf_lite_embedder"))
    assert re.search("computes in float16.*--quantize a16w8", refused_for("SM8850", bundle, tmp_path))
    assert "Use the CPU of that chip" in refused_for("SM8450", bundle, tmp_path)


@pytest.mark.chips
@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("kind", ["grouped", "llama3", *families.FAMILIES])
def test_every_family_compiles_whole_and_stays_near_transformers(converted, kind, chip):
    """The emulator refuses a bundle that leaves any operation to the CPU."""
    model = converted[f"{kind} a16w8 {chip}"]
    assert_near_transformers(model, model.bundle, least=0.98)


@pytest.mark.chips
@pytest.mark.parametrize(
    ("name", "least"), [("phi3 a16w4 SM8650", 0.9), ("qwen3 SM8450", 0.999), ("qwen3 SA8295", 0.999)]
)
def test_other_recipes_stay_near_transformers(converted, name, least):
    assert_near_transformers(converted[name], converted[name].bundle, least)
