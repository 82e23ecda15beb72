import collections
import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

import litert_executor as lx
from litert_executor.bundle.options import ConvertOptions
from tests import command
from tests.stock import npu_engine, stock_sequel
from tests.surgery import changed
from tests.tiny import random_tokens


@pytest.fixture(scope="module")
def static(converted):
    return converted["a16w8"]


def cache_codings(bundle):
    """Every type and scale that any port of any graph gives each layer's keys or values."""
    found = collections.defaultdict(set)
    for section in json.loads(command.run("inspect", bundle, "--json")[0])["sections"].values():
        for ports in section.get("signatures", {}).values():
            for name, port in [*ports["inputs"].items(), *ports["outputs"].items()]:
                if name.startswith("kv_"):
                    found[name.split("_", 2)[2]].add((port["type"], port.get("scale")))
    return dict(found)


def test_cache_is_int16_with_one_scale_in_every_signature_and_section(static):
    codings = cache_codings(static.bundle)
    assert sorted(codings) == ["k_0", "k_1", "v_0", "v_1"]
    assert all(len(one) == 1 and min(one)[0] == "int16" for one in codings.values())
    assert len({min(one)[1] for one in codings.values()}) == 4


@pytest.mark.parametrize(
    ("section", "kinds"),
    [("tf_lite_prefill_decode", {"FULLY_CONNECTED", "BATCH_MATMUL"}), ("tf_lite_mtp_drafter", {"FULLY_CONNECTED"})],
)
def test_products_take_int16_at_a_fixed_scale(static, section, kinds):
    model = flatbuffer_utils.read_model_from_bytearray(lx.Bundle.open(static.bundle).read(section))
    operands = [
        (kind, subgraph.tensors[operator.inputs[0]].type, len(subgraph.tensors[operator.outputs[0]].quantization.scale))
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if (kind := flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)) in kinds
    ]
    assert set(operands) == {(kind, schema.TensorType.INT16, 1) for kind in kinds}


@pytest.mark.parametrize(("name", "accelerator"), [("a16w8", "cpu"), ("a16w8 compiled", "npu")])
def test_logits_are_near_transformers_and_the_head_drafts(converted, name, accelerator):
    model = converted[name]
    with lx.load(model.bundle, accelerator) as llm:
        for count in (1, 20, 70):
            llm.executor.truncate(0)
            tokens = random_tokens(count)
            assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.995
        assert llm.generate(random_tokens(8), max_tokens=60, drafter="mtp", ignore_eos=True).stats.tokens_per_pass > 1.1


def test_stock_gives_our_text(static):
    with lx.load(static.bundle) as llm, npu_engine(static.bundle) as engine:
        results = (
            (text, llm.generate(text, raw=True, max_tokens=4, drafter="none")) for text in map(str, range(10**4))
        )
        text, ours = next(
            (text, r) for text, r in results if len(r.text) >= 4 and r.text.isascii() and r.text.isprintable()
        )
        assert stock_sequel(engine, text, 4) == ours.text


def test_new_head_gets_the_bundles_cache_scales(static, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "Name three rivers."}\n{"prompt": "1 + 2 = 日本"}')
    flags = ["--mtp", static.head, "--calibration", tmp_path / "prompts"]
    command.run("convert", static.bundle, *flags, "-o", tmp_path / "m.litertlm")
    assert cache_codings(tmp_path / "m.litertlm") == cache_codings(static.bundle)
    with lx.load(tmp_path / "m.litertlm") as llm:
        assert llm.generate(random_tokens(8), max_tokens=60, drafter="mtp", ignore_eos=True).stats.tokens_per_pass > 1.1


def test_saved_cache_is_used_only_with_its_own_scales(static, tmp_path, caplog):
    with lx.load(static.bundle) as llm:
        chat = llm.conversation()
        chat.send("hello there, ferry", max_tokens=4)
        chat.save(tmp_path / "chat")
        llm.executor.truncate(0)
        assert llm.restore(tmp_path / "chat").send("more", max_tokens=1).stats.reused_tokens
    with lx.load(changed(static.bundle, tmp_path, lambda graphs: None, cache_scales="other")) as llm:
        assert not llm.restore(tmp_path / "chat").send("more", max_tokens=1).stats.reused_tokens
    assert "another quantization" in caplog.text


def test_default_shapes_are_few():
    shapes = [(shape.role.value, shape.rows, shape.slots) for shape in ConvertOptions("a16w8").shapes()]
    assert shapes == [("prefill", 64, 2048), ("decode", 1, 2048), ("verify", 4, 2048), ("chunk", 64, 2048)]


def test_bad_calibration_is_refused_before_any_work(grouped, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}\n')
    start = ["convert", grouped.checkpoint, "-o", tmp_path / "m.litertlm", "--calibration", tmp_path / "prompts.jsonl"]
    assert "float one needs none" in command.refusal(*start, "--quantize", "none")
    assert "line 2" in command.refusal(*start, "--quantize", "a16w8").lower()
