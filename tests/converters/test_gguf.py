"""A GGUF file gives the model and the tokens of the checkpoint that llama.cpp made it from, or is refused by name."""

import re
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import torch

import litert_executor as lx
from converters import eager, resources
from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.gguf.container import GgufFile
from converters.checkpoint.gguf.tensors import GgmlMatrix
from converters.checkpoint.gguf.vocabulary import Vocabulary
from converters.checkpoint.packed import Selection
from converters.checkpoint.source import find_checkpoint
from converters.checkpoint.text import Text
from converters.checkpoint.weights import Weight, read_gguf_weights
from tests import command, families, tiny
from tests.gguf_files import FOLDER, SPLIT, rewritten

TYPE = gguf.GGMLQuantizationType
TOKEN = gguf.TokenType
LOGITS = safetensors.torch.load_file(FOLDER / "logits.safetensors")
FILES = sorted(path.name for path in FOLDER.glob("*.gguf") if path.name != SPLIT[0])  # a split file by its last part


def opened(path):
    return Checkpoint.open(find_checkpoint(str(path)), tiny.CONTEXT)


def text_of(path):
    source = find_checkpoint(str(path))
    return Text.load(source, source.generation_config()["eos_token_id"])


@pytest.mark.parametrize("file", FILES)
def test_file_gives_the_logits_of_the_checkpoint_that_it_was_made_from(file):
    checkpoint = opened(FOLDER / file)
    logits = checkpoint.model(LOGITS["tokens"][None]).logits[0, -1]
    torch.testing.assert_close(logits, LOGITS[re.split("[-.]", file)[0]], atol=1e-4, rtol=0)
    assert list(checkpoint.caveats()) == []


def test_our_decoder_takes_llama_3s_rope_scaling_from_the_file():
    with eager.load(FOLDER / "llama.gguf", context=tiny.CONTEXT) as llm:
        np.testing.assert_allclose(llm.executor.prefill(LOGITS["tokens"].tolist()), LOGITS["llama"], atol=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("file", ["llama", "gemma4", "qwen3_5"])
def test_file_is_converted_and_loaded(tmp_path, file):
    with lx.load(FOLDER / f"{file}.gguf", quantize="none") as llm:
        np.testing.assert_allclose(llm.executor.prefill(LOGITS["tokens"].tolist()), LOGITS[file], atol=1e-2)


def test_gemma_3_27b_scales_its_scores_by_its_hidden_size(tmp_path):
    path = rewritten(tmp_path / "m.gguf", {"gemma3.block_count": 62}, source="gemma3.gguf")
    assert find_checkpoint(str(path)).gguf.config["query_pre_attn_scalar"] == 16 // 4


def test_mtp_layer_of_qwen_3_5_is_left_out(tmp_path):
    changes = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    head = {"blk.2.nextn.enorm.weight": (np.ones(32, np.float32), TYPE.F32)}
    checkpoint = opened(rewritten(tmp_path / "m.gguf", changes, head, "qwen3_5.gguf"))
    assert checkpoint.fingerprint == opened(FOLDER / "qwen3_5.gguf").fingerprint


def test_setting_that_we_do_not_know_is_reported(tmp_path):
    (caveat,) = opened(rewritten(tmp_path / "m.gguf", {"llama.attention.novelty": 3})).caveats()
    assert "sets llama.attention.novelty, which is not applied" in caveat


def random_blocks(kind, rows=5):
    """Any bytes are valid blocks. These are those whose floats are finite."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * 512 // block_size
    blocks = np.random.default_rng(0).integers(0, 256, (4 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[is_finite][:count].reshape(rows, -1)


SYMMETRIC = {"Q4_0": (4, 32), "Q5_0": (5, 32), "Q8_0": (8, 32), "IQ4_NL": (8, 32), "Q6_K": (6, 16), "TQ1_0": (2, 256)}


@pytest.mark.parametrize("name", [*SYMMETRIC, "F32", "F16", "BF16", "Q4_1", "Q4_K", "IQ2_XS", "MXFP4"])
def test_rows_are_the_librarys_and_symmetric_types_have_their_integers(name):
    blocks = random_blocks(TYPE[name])
    expected = torch.from_numpy(gguf.dequantize(blocks, TYPE[name]))
    matrix = GgmlMatrix(blocks, TYPE[name])
    rows = torch.tensor([4, 0, 2])
    halves_swapped = torch.arange(512).roll(256)
    for weight, values in [
        (Weight(matrix), expected),
        (Weight(matrix).columns(slice(256, 512)), expected[:, 256:]),
        (Weight(Selection(matrix, rows=rows, columns=halves_swapped)), expected[rows][:, halves_swapped]),
    ]:
        assert weight.rows(slice(1, 3)).equal(values[1:3])
        assert weight.integer_format == SYMMETRIC.get(name)
        if name in SYMMETRIC:
            bits, group_size = SYMMETRIC[name]
            integers = weight.integers(slice(1, 3))
            assert (integers.values * integers.scales.repeat_interleave(group_size, dim=1)).equal(values[1:3])
            assert -(2 ** (bits - 1)) <= int(integers.values.min()) and int(integers.values.max()) < 2 ** (bits - 1)
    part_of_a_block = Weight(matrix).columns(slice(8, 24))
    assert part_of_a_block.rows().equal(expected[:, 8:24]) and part_of_a_block.integers() is None


def test_integers_of_queries_have_their_rows_in_transformers_order(tmp_path):
    """Row r of the file holds the integer r, with a scale of 0.5. A head has 12 rows."""
    blocks = np.zeros((48, 34), np.uint8)
    blocks[:, :2] = np.float16([0.5]).view(np.uint8)
    blocks[:, 2:] = np.arange(48)[:, None]
    path = rewritten(tmp_path / "m.gguf", tensors={"blk.0.attn_q.weight": (blocks, TYPE.Q8_0)})
    weight = read_gguf_weights(find_checkpoint(str(path)).gguf)["model.layers.0.self_attn.q_proj.weight"]
    integers = weight.integers(slice(12, 24))
    assert integers.values[:, 0].tolist() == [12, 14, 16, 18, 20, 22, 13, 15, 17, 19, 21, 23]
    assert integers.scales.tolist() == [[0.5]] * 12


def test_scale_of_a_whole_matrix_is_applied(tmp_path):
    path = rewritten(tmp_path / "m.gguf", tensors={"blk.0.ffn_up.scale": (np.float32([0.25]), TYPE.F32)})
    name = "model.layers.0.mlp.up_proj.weight"
    assert opened(path).read(name).equal(opened(FOLDER / "llama.gguf").read(name) / 4)


def test_memory_is_estimated_from_a_layers_weights():
    counts = resources._weight_counts(find_checkpoint(str(FOLDER / "mistral.gguf")))
    assert resources._largest_layer(counts) == 32 * (32 + 16 + 16 + 32) + 3 * 32 * 32 + 2 * 32


def test_byte_level_tokenizer_and_template_are_the_checkpoints():
    text = text_of(FOLDER / "llama.gguf")
    original = families.ascii_tokenizer()
    messages = [{"role": "user", "content": "Ab  ab, 12\nabc"}]
    prompt = original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert text.render(messages, opens_reply=True) == prompt
    assert text.tokenizer.tokenize("<|im_start|>ab ac\n") == ["<|im_start|>", "ab", "Ġ", "ac", "Ċ"]
    assert (len(text.tokenizer), text.stop_tokens(), text.start_token()) == (102, [1], None)


def vocabulary(**settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | {"general.architecture": "llama"}
    return Vocabulary(GgufFile("m.gguf", metadata, {}), rows=1000)


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", "I|'|M| camelCase|'s| 12345|(|é|)|\n"),
        ("smollm", "I|'|M| camelCase|'s| |1|2|3|4|5|(|é|)|\n"),
        ("llama-bpe", "I|'M| camelCase|'s| |123|45|(é|)\n"),
        ("minicpm5", "I|'M| camelCase|'s| |123|45|(é|)\n"),
        ("qwen2", "I|'M| camelCase|'s| |1|2|3|4|5|(é|)\n"),
        ("qwen35", "I|'M| camelCase|'s| |1|2|3|4|5|(é|)\n"),
        ("tekken", "I|'M| camel|Case|'s| |1|2|3|4|5|(é|)\n"),
        ("gpt-4o", "I'M| camel|Case's| |123|45|(é|)\n"),
    ],
)
def test_text_is_split_by_the_rules_that_the_file_names(name, pieces):
    text = pieces.replace("|", "")
    tokenizer = vocabulary(model="gpt2", pre=name, tokens=["a"], merges=[]).tokenizer()
    assert "|".join(text[begin:end] for _, (begin, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == pieces


@pytest.mark.parametrize("adds_space", [False, True])
def test_sentencepiece_vocabulary_gives_the_tokens_of_sentencepiece(adds_space):
    corpus = re.sub("[<▁]", "", (command.ROOT / "tests" / "tiny.py").read_text())  # with no text of a special token
    original = sentencepiece.SentencePieceProcessor(
        model_proto=families.sentencepiece_model(corpus, vocab_size=600, add_dummy_prefix=adds_space)
    )
    ids = range(len(original))
    kinds = {TOKEN.CONTROL: original.is_control, TOKEN.UNKNOWN: original.is_unknown, TOKEN.BYTE: original.is_byte}
    tokenizer = vocabulary(
        model="llama",
        tokens=[original.id_to_piece(id_) for id_ in ids],
        scores=[original.get_score(id_) for id_ in ids],
        token_type=[next((kind for kind, test in kinds.items() if test(id_)), TOKEN.NORMAL) for id_ in ids],
        add_space_prefix=adds_space,
        bos_token_id=0,
    ).tokenizer()
    text = corpus[:3000] + " 東京 🙂"
    assert tokenizer.encode(text).ids == original.encode(text, add_bos=True)
    assert tokenizer.decode(original.encode(text)) == text


def test_stop_tokens_are_known_by_their_text_and_an_ordinary_token_is_never_made_special():
    tokens = [",", "</s>", "<|eot_id|>", "<|end_of_text|>", "<think>", "[PAD5]"]
    types = [TOKEN.NORMAL, TOKEN.NORMAL, TOKEN.CONTROL, TOKEN.CONTROL, TOKEN.USER_DEFINED, TOKEN.UNUSED]
    found = vocabulary(
        model="gpt2", pre="qwen2", tokens=tokens, token_type=types, merges=[], bos_token_id=0, eos_token_id=3
    )
    assert found.generation_config()["eos_token_id"] == [3, 2]
    assert found.named_tokens() == {"eos_token": "<|end_of_text|>"}
    assert found.tokenizer().decode(range(6)) == ",</s><think>"


def test_template_for_tools_is_used_with_tools(tmp_path):
    text = text_of(rewritten(tmp_path / "m.gguf", {"tokenizer.chat_template.tool_use": "with tools"}))
    for tools, expected in [(None, "<|im_start|>user\nHi<|im_end|>\n"), ([{"name": "f"}], "with tools")]:
        messages = [{"role": "user", "content": "Hi"}]
        assert text.tokenizer.apply_chat_template(messages, tools, None, text.chat_template, tokenize=False) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "clip", "general.type": "mmproj"}, "is an mmproj file"),
        ({"general.type": "adapter"}, "is a LoRA"),
        ({"general.type": "imatrix"}, "not a model"),
        ({"general.architecture": "gpt2"}, "not supported: it is 'gpt2'"),
        ({"general.architecture": "jamba", "jamba.ssm.state_size": 16}, "has Mamba layers, which the converter lacks"),
        ({"llama.expert_count": 8}, "mixture of experts.*nearest to its size is HuggingFaceTB/SmolLM2-135M"),
        ({"llama.pooling_type": 3}, "for embeddings"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.rope.scaling.type": "novel"}, "rope scaling 'novel'"),
        ({"llama.embedding_length": None}, "lacks the setting llama.embedding_length"),
        ({"llama.attention.head_count": "four"}, "metadata .* is damaged"),
        ({"llama.block_count": 2**31 - 1}, "metadata .* is damaged"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer None"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer model 'rwkv'"),
        ({"tokenizer.ggml.merges": None}, "lacks the list tokenizer.ggml.merges"),
    ],
)
def test_file_that_cannot_work_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(lx.Error, match=cause):
        find_checkpoint(str(rewritten(tmp_path / "m.gguf", changes)))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.attn_sinks.weight": (np.ones(4, np.float32), TYPE.F32)}, "tensor blk.0.attn_sinks.weight"),
        ({"blk.0.attn_k.weight": None}, "missing, the first being model.layers.0.self_attn.k_proj.weight"),
        ({"output_norm.weight": (np.ones(32), TYPE.F64)}, "type F64, which the gguf library cannot dequantize"),
        ({"output_norm.weight": (np.full(32, np.nan, np.float32), TYPE.F32)}, "NaN"),
    ],
)
def test_tensors_that_cannot_work_are_refused_by_name(tmp_path, tensors, cause):
    with pytest.raises(lx.Error, match=cause):
        opened(rewritten(tmp_path / "m.gguf", tensors=tensors)).fingerprint  # noqa: B018 - it reads the weights


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:6], "ends within its header"),
        (lambda data: data[:1000], "ends within its header"),
        (lambda data: data[:-40], "is truncated: it ends before its tensor"),
        (lambda data: data[:4] + b"\x01" + data[5:], "version 1"),
        (lambda data: data[:4] + data[4:8][::-1] + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (lambda data: data.replace(b"general.type\x08", b"general.type\x63"), "damaged"),
        (lambda data: data.replace(b"output_norm.weight\x01\0\0\0\x20", b"output_norm.weight\x01\0\0\0\0"), "table"),
    ],
)
def test_damaged_file_is_refused_with_the_cause(tmp_path, spoil, cause):
    (tmp_path / "m.gguf").write_bytes(spoil((FOLDER / "llama.gguf").read_bytes()))
    with pytest.raises(lx.Error, match=cause):
        find_checkpoint(str(tmp_path / "m.gguf"))


def test_split_file_needs_all_its_parts_under_their_names(tmp_path):
    with pytest.raises(lx.Error, match=f"{SPLIT[1]} is not beside it"):
        find_checkpoint(shutil.copy(FOLDER / SPLIT[0], tmp_path))
    with pytest.raises(lx.Error, match="one of 2 parts, and its name says 1"):
        find_checkpoint(str(shutil.copy(FOLDER / SPLIT[0], tmp_path / "m.gguf")))
