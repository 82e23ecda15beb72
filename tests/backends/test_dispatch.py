"""The executor through LiteRT's real Intel compiler plugin and dispatch library, on the stand-in."""

import importlib.metadata
import json
import os
import re

import numpy as np
import pytest
from ai_edge_litert.aot.vendors import import_vendor

import litert_executor as lx
from litert_executor.backends import chips, intel
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.buffer import DeviceBuffer
from litert_executor.graph import outline
from tests import command, surgery
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import STORED, random_tokens

STAND_IN = "npu (cpu stand-in)"


@pytest.fixture(scope="module")
def compiled(converted):
    return converted["grouped compiled"]


@pytest.fixture(scope="module", params=["grouped", "gemma4"])
def on_npu(request, converted, environment):
    model = converted[f"{request.param} compiled"]
    with lx.load(model.bundle, "npu", environment=environment) as llm:
        yield model, llm


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_every_drafter_gives_transformers_tokens_through_every_cache_size(on_npu, drafter):
    model, llm = on_npu
    prompt = random_tokens(6) * 3
    expected = model.greedy(prompt, 60)
    result = llm.generate(prompt, max_tokens=60, drafter=make_drafter(drafter, prompt + expected), ignore_eos=True)
    assert (result.tokens, result.stats.accelerator) == (expected, STAND_IN)


def test_stand_in_computes_in_float32_or_refuses_and_leaves_the_variables_alone(compiled, monkeypatch, caplog):
    before = dict(os.environ)
    lx.load(compiled.bundle, "npu").close()
    assert (intel._property("CPU", "INFERENCE_PRECISION_HINT"), caplog.text, dict(os.environ)) == ("f32", "", before)
    monkeypatch.setattr(intel, "_property", lambda device, name: "bf16")  # as if the app had started OpenVINO
    with pytest.raises(lx.Error, match=r"set up for bf16.*ONEDNN_MAX_CPU_ISA"):
        lx.load(compiled.bundle, "npu")


def test_other_release_of_openvino_is_refused_with_the_one_to_install(grouped, compiled, tmp_path):
    (tmp_path / "openvino" / "libs").mkdir(parents=True)
    (tmp_path / "openvino" / "__init__.py").touch()
    with_other = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    fix = f"pip install openvino=={importlib.metadata.version('openvino')}"
    assert fix in command.refusal("generate", compiled.bundle, "a", "--accelerator", "npu", env=with_other)
    assert fix in command.refusal("compile", grouped.bundle, "--soc", "intel-cpu", "-o", tmp_path / "m", env=with_other)


def test_no_operation_is_left_off_the_npu(on_npu):
    coverage = outline.coverage(lx.Bundle.open(on_npu[0].bundle))
    assert {"decode", "verify", "chunk_16", "mtp_drafter"} < coverage.keys()
    assert all(one == (1, {}) for one in coverage.values())


def test_cache_stays_in_the_devices_buffers_which_the_drafter_shares(on_npu, monkeypatch):
    locking = {name: c_api.function(name) for name in ("LockTensorBuffer", "UnlockTensorBuffer")}
    monkeypatch.setattr(c_api, "function", locking.__getitem__)  # nothing is compiled, allocated or copied
    executor = on_npu[1].executor
    on_npu[1].generate(random_tokens(9), max_tokens=60, drafter="mtp", ignore_eos=True)
    main, drafter = executor.runner._verifying[4, executor.slots].main, executor.draft_pipelines()[0].drafter
    caches = {name: buffer for name, buffer in drafter.inputs.items() if name.startswith("kv_cache")}
    assert caches and all(isinstance(one, DeviceBuffer) and one is main.inputs[name] for name, one in caches.items())


def test_conversation_moves_from_the_npu_to_the_cpu(compiled, llm, tmp_path):
    with lx.load(compiled.bundle, "npu") as npu:
        chat = npu.conversation()
        chat.send("hello there", max_tokens=8)
        chat.save(tmp_path / "chat")
    llm.executor.truncate(0)
    result = llm.restore(tmp_path / "chat").send("more", max_tokens=8, ignore_eos=True)
    assert result.stats.reused_tokens > 16 and result.tokens == compiled.greedy(result.prompt_tokens, 8)


def test_executors_share_an_environment(compiled, grouped, environment):
    first, second = (lx.NpuExecutor(environment, lx.Bundle.open(compiled.bundle), "npu") for _ in range(2))
    with lx.NpuExecutor(environment, lx.Bundle.open(grouped.bundle)) as third:
        for executor, token in ((first, 5), (second, 6), (third, 7)):
            executor.prefill([token, 9])
        first.close()
        for executor, token in ((second, 6), (third, 7)):
            np.testing.assert_allclose(executor.prefill([8]), grouped.logits([token, 9, 8]), atol=2e-3)
    second.close()


def test_every_report_names_the_stand_in(compiled, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "hi"}\n')
    on_npu = ["--accelerator", "npu", "--max-tokens", 6]
    text, summary = command.run("generate", compiled.bundle, "hi", *on_npu)
    assert STAND_IN.upper() in summary and summary.count("\n") == 1
    assert text == compiled.text(compiled.answer(compiled.chat_tokens("hi"), 6)) + "\n"
    assert STAND_IN.upper() in command.run("bench", compiled.bundle, "--prompts", tmp_path / "prompts", *on_npu)[0]
    described = json.loads(command.run("inspect", compiled.bundle, "--json")[0])
    assert (described["soc"], described["stand_in"], described["runs_in_stock"]) == ("intel-cpu", True, False)


def with_update_slice(graph):
    """The plugin does not take this operation."""
    outputs, corner = graph.ports("outputs"), graph.constant(np.zeros(3, np.int32))
    logits = outputs["logits"]
    inputs = [graph.constant(np.zeros(graph.tensors[logits].shape, np.float32)), logits, corner]
    outputs["logits"] = graph.run(
        surgery.OPERATOR.DYNAMIC_UPDATE_SLICE, inputs, graph.tensor(graph.tensors[logits].shape)
    )
    graph.set_ports("outputs", outputs)


def test_what_the_npu_leaves_is_reported_by_compile_load_and_check(grouped, tmp_path, caplog):
    source = surgery.changed(grouped.bundle, tmp_path, surgery.in_signatures("verify_16", with_update_slice))
    partly = tmp_path / "npu.litertlm"
    report = json.loads(command.run("compile", source, "--soc", "intel-cpu", "-o", partly, "--json")[0])["signatures"]
    assert (report["verify_16"]["left_on_cpu"], report["verify"]["left_on_cpu"]) == ({"DYNAMIC_UPDATE_SLICE": 1}, {})
    assert report["verify_16"]["taken"]["FULLY_CONNECTED"] == 2 * 5 + 1
    with lx.load(partly, "npu") as llm:
        result = llm.generate([5, 6, 7], max_tokens=20, drafter="mtp", width=16, ignore_eos=True)
    assert (result.tokens, result.stats.accelerator) == (grouped.greedy([5, 6, 7], 20), f"{STAND_IN} and cpu")
    assert "verify_16: 1 DYNAMIC_UPDATE_SLICE" in caplog.text
    out, _ = command.run("check", partly, "--accelerator", "npu", "--record", tmp_path / "golden", status=1)
    assert "verify_16 leaves 1 DYNAMIC_UPDATE_SLICE on the CPU" in out


@pytest.mark.parametrize(
    ("soc", "accelerator", "cause"),
    [
        ("intel-cpu", "cpu", "compiled for intel-cpu, so it cannot run on the CPU"),
        ("intel-cpu", "gpu", "compiled for intel-cpu, so it cannot run on the GPU"),
        ("intel-lnl", "npu", "finds no NPU here.*--soc intel-cpu"),
        ("qualcomm-sm8650", "npu", "compiled for qualcomm-sm8650.*libLiteRtDispatch_Qualcomm"),
    ],
)
def test_bundle_for_other_hardware_is_refused(compiled, tmp_path, monkeypatch, soc, accelerator, cause):
    if intel.npu_architecture():  # this machine has one
        monkeypatch.setattr(intel, "npu_architecture", lambda: None)
    with pytest.raises(lx.Error, match=cause):
        lx.load(surgery.changed(compiled.bundle, tmp_path, lambda graphs: None, soc=soc), accelerator)


def test_bundle_for_the_vendors_other_chip_is_refused(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(intel, "npu_architecture", lambda: "5010")
    with pytest.raises(lx.Error, match="compiled for intel-lnl, but this is intel-ptl"):
        lx.load(surgery.changed(compiled.bundle, tmp_path, lambda graphs: None, soc="intel-lnl"), "npu")


def test_bundle_that_the_gpu_cannot_run_is_refused_before_it_is_tried(converted, tmp_path):
    for bundle, cause in [
        (converted["a16w8"].bundle, "no int16"),
        (surgery.changed(converted["int8"].bundle, tmp_path, lambda graphs: None, quantize="int4"), "int4.*crashes"),
        (STORED / "format_1.litertlm", "Convert it again"),
    ]:
        with pytest.raises(lx.Error, match=cause):
            lx.load(bundle, "gpu")


def test_graph_that_was_not_compiled_does_not_fall_back(grouped, tmp_path):
    with pytest.raises(lx.Error, match=r"No operation of \w+ .* was compiled for the NPU"):
        lx.load(surgery.changed(grouped.bundle, tmp_path, lambda graphs: None, soc="intel-cpu"), "npu")


def test_missing_npu_gpu_or_library_is_an_error(compiled, grouped, tmp_path):
    assert "is not compiled for an NPU" in command.refusal("generate", grouped.checkpoint, "a", "--accelerator", "npu")
    start = ["generate", compiled.bundle, "a", "--accelerator", "npu", "--dispatch-library"]
    assert "no dispatch library" in command.refusal(*start, tmp_path)
    assert "not a folder" in command.refusal(*start, tmp_path / "none")
    no_driver = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "none.json")}
    assert "do not fall back" in command.refusal("generate", grouped.bundle, "a", "--accelerator", "gpu", env=no_driver)


def test_chips_cover_every_vendor_of_litert():
    theirs = {repr(one.target) for one in import_vendor.AllRegisteredBackend.create({}).specialize()}
    assert {name.split("_ANDROID")[0] for name in theirs} - {"fallback"} == {
        repr(c.target).split("_ANDROID")[0] for c in chips.known_chips()
    }
    assert [chips.Chip.named(name).name for name in ("SM8650", "Tensor_G5", "LNL", "intel-cpu")] == [
        *("qualcomm-sm8650", "google-tensor-g5", "intel-lnl", "intel-cpu")
    ]


@pytest.mark.parametrize(
    ("soc", "cause"),
    [
        ("sm9999", "no chip 'sm9999'.*qualcomm-sm8650"),
        ("mediatek-mt6991", "pip install ai-edge-litert-sdk-mediatek"),
        ("intel-lnl", "pip install ai-edge-litert-sdk-intel"),
    ],
)
def test_compile_names_the_unknown_chip_or_the_missing_sdk(grouped, tmp_path, soc, cause):
    assert re.search(cause, command.refusal("compile", grouped.bundle, "--soc", soc, "-o", tmp_path / "m.litertlm"))
    assert not list(tmp_path.iterdir())


def test_failed_compile_leaves_the_old_output(grouped, compiled, tmp_path):
    """The user's SDK goes before the extra's. This one has no libraries, so the real plugin starts, and fails."""
    (tmp_path / "ai_edge_litert_sdk_qualcomm.py").write_text("def path_to_sdk_libs(): return '.'")
    output = tmp_path / "out" / "m.litertlm"
    output.parent.mkdir()
    output.write_bytes(b"old")
    with_sdk = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    message = command.refusal("compile", grouped.bundle, "--soc", "SM8650", "-o", output, env=with_sdk)
    assert "could not compile tf_lite_prefill_decode for qualcomm-sm8650" in message
    assert "compiled for intel-cpu already" in command.refusal("compile", compiled.bundle, "--soc", "LNL", "-o", output)
    assert [(path, path.read_bytes()) for path in output.parent.iterdir()] == [(output, b"old")]
