"""A whole int4 bundle: its weights' types, its logits, and its text in LiteRT-LM."""

import collections
import math
import re

import pytest
import torch
import transformers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

import litert_executor as lx
from tests import command, heads, tiny
from tests.litert_lm_runtime import litert_lm_reply, npu_engine
from tests.routes import assert_one_result_by_every_route

TEXTS = ("The quick brown fox. ", "1 + 2 = 3; ", "WHY? ", "naïve {x: [y]} ")


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    """A tiny Llama whose blocks have different scales, so that a misplaced scale shows."""
    folder = tmp_path_factory.mktemp("int4")
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, eos_token_id=1, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.model.layers.parameters():
        if weight.shape[1:] == (64,):
            scales = 2.0 ** torch.randint(-8, -5, (len(weight), 2)).repeat_interleave(32, dim=1)
            weight.copy_(torch.randint(-7, 8, weight.shape) * scales)
    model.lm_head.weight[96:] *= 0.1  # so that replies are printable ASCII, which both runtimes show alike
    model.save_pretrained(folder / "checkpoint")
    tiny.byte_level_tokenizer().save_pretrained(folder / "checkpoint")
    head = heads.save_random_head(folder / "checkpoint", folder / "head")
    flags = ["--quantize", "int4", "--mtp", head, "--context", 64, "--prefill-lengths", 8, "--widths", 4]
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(f'{{"prompt": "{text * 20}"}}\n' for text in TEXTS))
    _, err = command.run(
        "convert", folder / "checkpoint", "-o", folder / "m.litertlm", *flags, "--calibration", prompts
    )
    assert "intermediate_size is 80. The layers that take those get int8" in err
    assert re.search(r"Distance from float, on 63 held-out tokens: a mean KL divergence of 0\.0\d+, and", err)
    return tiny.Converted(folder / "checkpoint", folder / "m.litertlm", head)


def test_a_quarter_of_a_small_model_keeps_8_bits_beside_the_lm_head_and_the_odd_layers(int4):
    model = flatbuffer_utils.read_model_from_bytearray(
        bytearray(lx.Bundle.open(int4.bundle).read("tf_lite_prefill_decode"))
    )
    (decode,) = (graph for graph in model.subgraphs if graph.name == b"decode")
    weights = collections.Counter()
    for tensor in decode.tensors:
        weights[tensor.type] += math.prod(tensor.shape)
    always_int8 = 320 * 64 + 2 * 64 * 80
    divisible = 2 * (4 * 64 + 2 * 80) * 64
    chosen = weights[schema.TensorType.INT8] - always_int8
    assert weights[schema.TensorType.INT4] == divisible - chosen
    assert divisible / 4 - 64 * 64 < chosen <= divisible / 4
    stored = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None and len(buffer.data) >= 2048)
    assert stored == weights[schema.TensorType.INT8] + weights[schema.TensorType.INT4] // 2  # no matrix is there twice


def test_logits_are_near_transformers_in_every_shape_and_every_drafter_runs(int4):
    tokens = tiny.random_tokens(21)
    with lx.load(int4.bundle) as llm:
        found = [llm.executor.prefill(tokens[:16])]
        found += list(llm.executor.verify(lx.DraftTree.chain(tokens[16:20])).logits)
        llm.executor.commit(range(4))
        found.append(llm.executor.prefill(tokens[20:]))
        for end, logits in enumerate(found, start=16):
            expected = int4.logits(tokens[:end])
            assert (logits - expected).std() < 0.15 * expected.std()
        plain = llm.generate(tokens * 2, max_tokens=20, drafter="none", ignore_eos=True).tokens
        for drafter in ("context", "lookahead", "mtp", "auto"):
            result = llm.generate(tokens * 2, max_tokens=20, drafter=drafter, width=4, ignore_eos=True)
            assert (result.tokens, bool(result.stats.acceptance_by_drafter)) == (plain, True)


def test_logits_are_the_same_bits_by_every_route(int4):
    assert_one_result_by_every_route(int4.bundle)


def test_litert_lm_npu_executor_runs_it(int4):
    with lx.load(int4.bundle) as llm, npu_engine(int4.bundle, enable_benchmark=True) as engine:
        texts = [(litert_lm_reply(engine, text, 3)[0], llm.generate(text, max_tokens=3).text) for text in "abcdefgh"]
    assert sum(theirs == ours != "" for theirs, ours in texts) >= 6  # shapes differ, so a near tie may go either way
    assert len({ours for _, ours in texts}) > 1


def test_model_with_no_layer_that_fits_the_blocks_is_refused(grouped, tmp_path):
    assert "Use --quantize int8" in command.refusal(
        "convert", grouped.checkpoint, "-o", tmp_path / "m", "--quantize=int4"
    )
