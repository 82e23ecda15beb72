"""The static quantizations for NPUs, a16w8 and a16w4."""

import collections
import json

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

import litert_executor as lx
from converters.drafter_export import Step
from drafters.head_file import HeadFile
from drafters.mtp_head import Head
from litert_executor.bundle.options import ConvertOptions
from litert_executor.graph import outline
from tests import command, plugin_lists, tiny
from tests.catalogue import convert_in_process
from tests.litert_lm_runtime import litert_lm_sequel, npu_engine
from tests.surgery import DRAFTER, MAIN, changed
from tests.tiny import random_tokens


@pytest.fixture(scope="module")
def static(converted):
    return converted["a16w8"]


def cache_quantizations(bundle):
    """Returns every type and scale that a port of any graph has, for each layer's keys and values."""
    found = collections.defaultdict(set)
    for section in json.loads(command.run("inspect", bundle, "--json")[0])["sections"].values():
        for ports in section.get("signatures", {}).values():
            for name, port in [*ports["inputs"].items(), *ports["outputs"].items()]:
                if name.startswith("kv_"):
                    found[name.split("_", 2)[2]].add((port["type"], port.get("scale")))
    return dict(found)


def test_cache_is_int16_with_one_scale_in_every_signature_and_section(static):
    quantizations = cache_quantizations(static.bundle)
    assert sorted(quantizations) == ["k_0", "k_1", "v_0", "v_1"]
    assert all(len(found) == 1 for found in quantizations.values())
    types, scales = zip(*set.union(*quantizations.values()), strict=True)
    assert set(types) == {"int16"}
    assert len(set(scales)) == 4


@pytest.mark.parametrize("section", [MAIN, DRAFTER])
def test_matmuls_take_int16_at_a_fixed_scale(static, section):
    kinds = {"FULLY_CONNECTED", "BATCH_MATMUL"}
    model = flatbuffer_utils.read_model_from_bytearray(lx.Bundle.open(static.bundle).read(section))
    found = set()
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            kind = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
            if kind in kinds:
                output_scales = subgraph.tensors[operator.outputs[0]].quantization.scale
                found.add((kind, subgraph.tensors[operator.inputs[0]].type, len(output_scales)))
    assert found == {(kind, schema.TensorType.INT16, 1) for kind in kinds}


@pytest.mark.parametrize(("name", "accelerator"), [("a16w8", "cpu"), ("a16w8 compiled", "npu")])
def test_logits_are_near_transformers_and_the_head_drafts(converted, name, accelerator):
    model = converted[name]
    with lx.load(model.bundle, accelerator) as llm:
        for count in (1, 20, 70):
            llm.executor.truncate(0)
            tokens = random_tokens(count)
            assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.995
        assert llm.generate(random_tokens(8), max_tokens=60, drafter="mtp", ignore_eos=True).stats.tokens_per_pass > 1.1


def is_printable_ascii(text):
    return text.isascii() and text.isprintable()


def test_litert_lm_gives_our_text(static):
    with lx.load(static.bundle) as llm, npu_engine(static.bundle) as engine:
        prompts = map(str, range(10**4))
        answers = ((prompt, llm.generate(prompt, raw=True, max_tokens=4, drafter="none").text) for prompt in prompts)
        prompt, ours = next((prompt, text) for prompt, text in answers if is_printable_ascii(text) and len(text) >= 4)
        assert litert_lm_sequel(engine, prompt, 4) == ours


def test_new_head_gets_the_bundles_cache_scales(static, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "Name three rivers."}\n{"prompt": "1 + 2 = 日本"}')
    flags = ["--mtp", static.head, "--calibration", tmp_path / "prompts"]
    command.run("convert", static.bundle, *flags, "-o", tmp_path / "m.litertlm")
    assert cache_quantizations(tmp_path / "m.litertlm") == cache_quantizations(static.bundle)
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


@pytest.mark.parametrize("name", ["a16w8", pytest.param("gemma4 a16w8", marks=pytest.mark.extended), "phi3 a16w4"])
def test_mediatek_and_google_support_every_operation(converted, name):
    """The exceptions are the operations that put a drafter's logits in the vocabulary's order."""
    for signature, coverage in outline.coverage(lx.Bundle.open(converted[name].bundle)).items():
        has_every_token = signature.startswith("mtp_drafter") and "reduced" not in signature
        assert coverage.left.keys() - plugin_lists.MEDIATEK_TAKES <= (
            {"GATHER", "TOPK_V2"} if has_every_token else set()
        )
        assert not coverage.left.keys() & plugin_lists.GOOGLE_REFUSES


def test_a16w4_has_one_scale_for_each_row_of_four_bits_and_stays_near_transformers(converted):
    model = converted["phi3 a16w4"]
    tokens = random_tokens(20)
    graph = flatbuffer_utils.read_model_from_bytearray(lx.Bundle.open(model.bundle).read(MAIN)).subgraphs[0]
    int4_weights = [tensor for tensor in graph.tensors if tensor.type == schema.TensorType.INT4]
    assert int4_weights
    assert all(len(weight.quantization.scale) == weight.shape[0] for weight in int4_weights)
    with lx.load(model.bundle) as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.93


@pytest.mark.parametrize("name", ["a16w8", pytest.param("gemma4 a16w8", marks=pytest.mark.extended)])
def test_wide_step_gives_each_node_the_guess_of_its_own_step(converted, name):
    with lx.load(converted[name].bundle) as llm:
        llm.executor.prefill(random_tokens(9))
        root = llm.executor.draft(5, None)
        nodes = [(token, root._replace(hidden_state=root.hidden_state * (1 + token / 9))) for token in range(3, 7)]
        for node, guess in zip(nodes, llm.executor.runner.draft_nodes(llm.executor.state, nodes), strict=True):
            own = llm.executor.draft(*node)
            np.testing.assert_allclose(guess.hidden_state, own.hidden_state, atol=0.02)
            np.testing.assert_allclose(guess.probabilities, own.probabilities, atol=0.01)


def test_first_tokens_outliers_cost_the_other_tokens_no_precision(tmp_path):
    """As in real models, one neuron gives the first token a value thousands of times the others'."""
    model = tiny.Converted(tiny.save_checkpoint(tmp_path / "model", "grouped"), tmp_path / "m.litertlm")
    weights = model.model.model
    first = weights.layers[0]
    weights.embed_tokens.weight[:, 0] = 0
    weights.embed_tokens.weight[0] = 100 * (torch.arange(48) == 0)
    first.self_attn.o_proj.weight[0] = first.self_attn.v_proj.weight[:, 0] = 0
    first.mlp.gate_proj.weight[0] = first.mlp.up_proj.weight[0] = 30 * (torch.arange(48) == 0)
    model.model.save_pretrained(model.checkpoint)
    convert_in_process(model, "a16w8", allow_inaccurate=True)  # the outlier is beyond float16, but this is the CPU
    with lx.load(model.bundle) as llm:
        tokens = [0, *random_tokens(20)]
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.995


@pytest.mark.extended
def test_int8_cache_is_near_transformers_here_on_the_emulator_and_with_a_new_head(grouped, tmp_path):
    model = tiny.Converted(grouped.checkpoint, tmp_path / "m.litertlm")
    convert_in_process(model, "a16w8", int8_cache=True)
    with_head, compiled = tmp_path / "head.litertlm", tmp_path / "npu.litertlm"
    command.run("convert", model.bundle, "--mtp", grouped.head, "-o", with_head)
    command.run("compile", with_head, "--soc", "SM8650", "--no-weight-sharing", "-o", compiled)
    assert {kind for found in cache_quantizations(with_head).values() for kind, _ in found} == {"int8"}
    tokens = random_tokens(40)
    for bundle, accelerator in ((with_head, "cpu"), (compiled, "npu-emulator")):
        with lx.load(bundle, accelerator) as llm:
            assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.99
            assert llm.generate(tokens[:8], max_tokens=40, drafter="mtp", ignore_eos=True).stats.tokens_per_pass > 1.05


def test_default_shapes_are_few():
    shapes = [(shape.role.value, shape.rows, shape.slots) for shape in ConvertOptions("a16w8").shapes()]
    passes = [("decode", 1), ("verify", 4), ("verify", 32), ("chunk", 128)]
    assert shapes == [("prefill", 128, 2048), *((*one, slots) for slots in (2048, 512) for one in passes)]
    assert ConvertOptions("a16w8").shapes([128])[0].rows == 64


@pytest.mark.parametrize(
    ("context", "sizes"),
    [(512, (512,)), (768, (768,)), (8192, (512, 2048, 8192)), (32_768, (512, 2048, 8192, 32_768))],
)
def test_cache_sizes_grow_in_tiers(context, sizes):
    assert ConvertOptions("a16w8", context).cache_sizes == sizes


def test_npu_prefills_a_few_tokens_in_one_padded_pass_where_the_cpu_takes_them_one_by_one(converted):
    for name, accelerator, rows in (("grouped a16w8", "cpu", 1), ("grouped a16w8 SM8650", "npu-emulator", 16)):
        with lx.load(converted[name].bundle, accelerator) as llm:
            assert llm.executor.runner.chunk_length(llm.executor.state, 2) == rows


def test_sample_caches_for_lowering_a_large_models_head_take_no_memory(grouped):
    step = Step(Head.from_file(HeadFile.read(grouped.head)))
    inputs = step.sample_inputs(1, 10**6, 10**6)
    assert max(tensor.untyped_storage().nbytes() for name, tensor in inputs.items() if "cache" in name) < 100


def test_bad_calibration_is_refused_before_any_work(grouped, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}\n')
    start = ["convert", grouped.checkpoint, "-o", tmp_path / "m.litertlm", "--calibration", tmp_path / "prompts.jsonl"]
    assert "float one needs none" in command.refusal(*start, "--quantize", "none")
    assert "line 2" in command.refusal(*start, "--quantize", "a16w8").lower()
