"""A quantized checkpoint's own integers reach the bundle, the CPU's kernels, the plain graphs and LiteRT-LM."""

import dataclasses
import json
import re
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import TensorType

import litert_executor as lx
from converters import drafter_export
from converters.checkpoint.gguf.tensors import GgmlMatrix
from converters.checkpoint.packed import IntegerFormat, Integers, PackedMatrix
from converters.checkpoint.source import find_checkpoint
from converters.checkpoint.weights import EMBEDDING, Weight
from converters.convert import Job, convert
from converters.export.stage_graphs import write_embedder_of
from converters.quantize.keeping import Keeper, choose
from converters.reports import Reports
from litert_executor.backends import placement
from litert_executor.backends.cpu import kernel
from litert_executor.bundle import contract
from litert_executor.bundle.options import ConvertOptions
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.editing import SignatureEditor, read_signatures
from litert_executor.graph.kept_matmul import find_kept_matmuls
from tests import families, heads, tiny
from tests.catalogue import convert_in_process
from tests.litert_lm_runtime import litert_lm_reply, npu_engine

HEAD_SIZE = 32
SHAPES = {"context": 64, "widths": (4,), "prefill_lengths": (16,), "cache_sizes": (64,)}
# Every other matrix is Q4_0.
TYPES = {"token_embd": "Q8_0", "blk.1.attn_v": "Q8_0", "blk.1.attn_output": "Q5_0", "blk.1.ffn_down": "Q4_1"}


def stored_integers(blocks, kind):
    """The integers and the scales of Q4_0 or Q8_0, straight from ggml's bytes."""
    blocks = blocks.reshape(len(blocks), -1, 18 if kind == "Q4_0" else 34)
    scales, packed = blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32), blocks[..., 2:]
    if kind == "Q8_0":
        return packed.view(np.int8).reshape(len(blocks), -1), scales
    return np.concatenate([packed & 15, packed >> 4], axis=-1).astype(np.int8).reshape(len(blocks), -1) - 8, scales


def save_gguf(path, model, tokenizer):
    """Quantizes a Qwen2 model, which is left with the dequantized weights. Returns each matrix's bytes."""
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(tokens) - 2))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config.num_hidden_layers)
    matrices = {}
    for name, weight in model.named_parameters():
        name = names.get_name(name, (".weight", ".bias"))
        if weight.ndim == 1:
            writer.add_tensor(name, weight.numpy())
            continue
        module = name.removesuffix(".weight")
        kind = gguf.GGMLQuantizationType[TYPES.get(module, "Q4_0")]
        matrices[module] = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(name, matrices[module], raw_dtype=kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(matrices[module], kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return matrices


@dataclasses.dataclass(frozen=True)
class Kept(tiny.Converted):
    """Its `checkpoint` has the dequantized weights."""

    matrices: dict | None = None
    reports: str = ""


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    tokenizer = tiny.byte_level_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 2 * HEAD_SIZE, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer), intermediate_size=96, initializer_range=0.1, tie_word_embeddings=True, **sizes
    )
    model = transformers.Qwen2ForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms start as ones and biases as zeros, which would hide a lost one
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight[3, :32] = 0  # its scale is zero, which XNNPACK refuses
    matrices = save_gguf(folder / "model.gguf", model, tokenizer)
    model.save_pretrained(folder / "dequantized")
    tokenizer.save_pretrained(folder / "dequantized")

    with (folder / "reports").open("w") as reports:
        job = Job(folder / "model.litertlm", None, [], Reports(reports))
        convert(find_checkpoint(str(folder / "model.gguf")), "kept", ConvertOptions(mtp="none", **SHAPES), job)
    return Kept(folder / "dequantized", job.output, matrices=matrices, reports=(folder / "reports").read_text())


def decode_graph(bundle):
    model = read_signatures(memoryview(lx.Bundle.open(bundle).read(contract.MAIN)), lambda name: name == "decode")
    return SignatureEditor(model, model.signatureDefs[0])


def test_bundle_holds_the_files_very_integers_and_scales(kept):
    flow = Dataflow(decode_graph(kept.bundle))
    matmuls = list(find_kept_matmuls(flow).values())
    assert [matmul.bits for matmul in matmuls] == [4, 4, 4, 4, 4, 8, 8, 4, 4, 8, 8]
    found = [matmul.integers(flow) for matmul in matmuls]

    def in_file(module):
        return stored_integers(kept.matrices[module], TYPES.get(module, "Q4_0"))

    def holds(index, values, scales):
        """A block of zeros has a scale of its own."""
        is_used = scales != 0
        return np.array_equal(found[index][0], values) and np.array_equal(found[index][1][is_used], scales[is_used])

    for module in ("blk.0.attn_output", "blk.0.ffn_down", "token_embd"):
        index = {"blk.0.attn_output": 1, "blk.0.ffn_down": 4, "token_embd": 10}[module]
        assert holds(index, *in_file(module)), module
    for module in ("blk.0.ffn_gate", "blk.0.ffn_up", "blk.1.ffn_gate", "blk.1.ffn_up"):
        assert sum(holds(index, *in_file(module)) for index in (2, 3, 7, 8)) == 1, module

    def fused(layer):
        """The queries carry attention's scaling."""
        values, scales = zip(*(in_file(f"blk.{layer}.attn_{part}") for part in "qkv"), strict=True)
        return np.vstack(values), np.vstack([scales[0] * np.float32(HEAD_SIZE**-0.5), *scales[1:]])

    values, scales = fused(0)
    assert 0.3 < (scales < 0).mean() < 0.7
    assert holds(0, values, scales)
    values, scales = fused(1)  # in 8 bits, a scale's sign is in its integers
    assert holds(5, values * np.sign(scales).repeat(32, axis=1), np.abs(scales))


def test_convert_names_what_it_rounds_again_and_calibrates_nothing(kept):
    assert "are rounded to 8 bits: mlp.down_proj." in kept.reports
    assert "take as much room: self_attn.q_proj, self_attn.k_proj." in kept.reports
    assert "gradients" not in kept.reports
    assert lx.Bundle.open(kept.bundle).manifest().quantize == "int4"


def test_gpu_refuses_the_bundle_and_names_the_flag_that_helps(kept):
    with pytest.raises(lx.AcceleratorError, match="--requantize"):
        placement._check_fits_gpu(lx.Bundle.open(kept.bundle), {})


@pytest.mark.parametrize("kind", [lx.NpuExecutor, PlainExecutor])
def test_logits_are_those_of_the_dequantized_weights(kept, environment, kind):
    """Only the activations are rounded."""
    tokens = tiny.random_tokens(20)
    with kind(environment, lx.Bundle.open(kept.bundle)) as executor:
        found = [executor.prefill(tokens[:-1]).copy(), executor.prefill(tokens[-1:]).copy()]
    expected = np.stack([kept.logits(tokens[:-1]), kept.logits(tokens)])
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_logits_are_the_same_bits_in_every_instruction_set_and_on_any_processor(kept, monkeypatch):
    found = set()
    for instruction_set in kernel.instruction_sets():
        monkeypatch.setattr(kernel, "instruction_set", lambda name=instruction_set: name)
        monkeypatch.setattr(kernel, "platform_name", lambda name=instruction_set: name)
        with lx.load(kept.bundle) as llm:
            found.add((llm.executor.prefill(tiny.random_tokens(20)).tobytes(), llm.executor.backend.numerics))
    assert len(found) == 1


def test_litert_lm_gives_the_text_of_the_dequantized_weights(kept):
    """Only clear choices of whole characters are compared, since the runtimes round their activations differently."""
    compared = 0
    with npu_engine(kept.bundle, enable_benchmark=True) as engine:
        for message in map(str, range(40)):
            logits = kept.logits(kept.chat_tokens(message))
            second, first = np.sort(logits)[-2:]
            expected = kept.text([logits.argmax()])
            if first - second > 0.1 and expected.isascii() and expected.isprintable():
                assert litert_lm_reply(engine, message, 1)[0].strip() == expected.strip()
                compared += 1
    assert compared >= 3


def embeddings(graph, tokens):
    decode = Interpreter(model_content=graph).get_signature_runner("decode_embedder")
    return np.stack([decode(token_ids=np.array([[token]], np.int32))["embeddings"][0, 0] for token in tokens])


def test_tied_table_is_stored_once_and_gives_the_files_embeddings_exactly(kept):
    bundle = lx.Bundle.open(kept.bundle)
    table = kept.model.get_input_embeddings().weight.numpy()
    assert bundle.sections[contract.EMBEDDER].shared_size(bundle.sections[contract.MAIN]) > table.size
    assert np.array_equal(embeddings(bundle.read(contract.EMBEDDER), range(len(table))), table)


def test_mtp_head_borrows_the_files_rows_of_the_lm_head(kept):
    table = kept.model.get_input_embeddings().weight.numpy()
    size, rows = drafter_export._lm_head_rows(decode_graph(kept.bundle), np.array([200, 3, 7]))
    assert size == len(table)
    assert np.array_equal(rows, table[[200, 3, 7]])


def save_compressed(folder, bits, group_size, is_signed=True):
    """Rounds a checkpoint's matrices in place, and writes their integers as compressed-tensors does."""
    floats = safetensors.torch.load_file(folder / "model.safetensors")
    stored = dict(floats)
    for name, weight in floats.items():
        if "tokens_per_layer" in name:  # it is always rounded again, so it gets values that this does not change
            floats[name] = stored[name] = weight.sign() / 8
        elif weight.ndim == 2:
            groups = weight.unflatten(1, (-1, group_size or weight.shape[1]))
            scales = (groups.abs().amax(dim=-1) / (2 ** (bits - 1) - 1.5)).bfloat16().float()
            if bits == 4 and is_signed:
                scales *= groups[..., 0].sign()
            values = (groups / scales[..., None]).nan_to_num().round()  # the padding token has zeros
            floats[name] = (values * scales[..., None]).flatten(1)
            stored |= {name: values.flatten(1).to(torch.int8), f"{name}_scale": scales}
    safetensors.torch.save_file(floats, folder / "model.safetensors", {"format": "pt"})
    compressed = shutil.copytree(folder, folder.with_name("compressed"))
    safetensors.torch.save_file(stored, compressed / "model.safetensors", {"format": "pt"})
    groups = {"all": {"weights": {"num_bits": bits, "group_size": group_size}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    config = json.loads((folder / "config.json").read_text())
    (compressed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return compressed


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "bits", "group_size"),
    [("lfm2", 4, 32), ("lfm3", 8, 32), ("qwen3_5", 8, 32), ("gemma4", 8, 32), ("granite4", 8, None), ("phi3", 4, None)],
)
def test_every_kind_of_layer_keeps_its_integers_and_takes_an_mtp_head(tmp_path, family, bits, group_size):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.1}
    sizes |= {"global_head_dim": 32, "hidden_size_per_layer_input": 32} if family == "gemma4" else {}
    folder = families.save_checkpoint(tmp_path / family, family, **sizes)
    compressed = save_compressed(folder, bits, group_size)
    head = heads.save_random_head(folder, tmp_path / "head.safetensors")
    model = tiny.Converted(folder, tmp_path / "model.litertlm", head)
    reports = convert_in_process(dataclasses.replace(model, checkpoint=compressed), "auto", tuple(SHAPES.values()))
    rounded = re.findall(r"are rounded to 8 bits: (.*)\.", reports)
    assert rounded == (["embed_tokens_per_layer"] if family == "gemma4" else [])

    tokens = tiny.random_tokens(20)
    with lx.load(model.bundle) as llm:
        assert llm.executor.backend.numerics, "it does not run on our kernels"
        expected = model.logits(tokens)
        tolerance = 0.06 if bits == 4 else 0.005  # the activations have 8 bits, or 16
        assert np.linalg.norm(llm.executor.prefill(tokens) - expected) < tolerance * np.linalg.norm(expected)
        plain, drafted = (llm.generate(tokens, max_tokens=8, drafter=name).tokens for name in ("none", "mtp"))
        assert drafted == plain


def test_npu_bundle_keeps_4_bit_integers_that_have_a_scale_for_each_row(tmp_path):
    folder = families.save_checkpoint(tmp_path / "phi3", "phi3")
    compressed = save_compressed(folder, 4, None, is_signed=False)
    model = tiny.Converted(folder, tmp_path / "model.litertlm")
    reports = convert_in_process(dataclasses.replace(model, checkpoint=compressed), "a16w4")
    assert "keep the checkpoint's own integers" in reports

    graph = decode_graph(model.bundle)
    stored = {
        bytes(graph.model.buffers[tensor.buffer].data) for tensor in graph.tensors if tensor.type == TensorType.INT4
    }
    down = safetensors.torch.load_file(compressed / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    low, high = (down.numpy().view(np.uint8).reshape(-1, 2) & 15).T
    assert bytes(low | high << 4) in stored
    tokens = tiny.random_tokens(20)
    with lx.load(model.bundle) as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.999


class Symmetric(PackedMatrix):
    """Random integers, with scales of both signs unless told otherwise."""

    def __init__(self, bits, group_size, rows=8, columns=128, is_signed=True):
        super().__init__(rows, columns)
        generator = torch.Generator().manual_seed(bits + group_size)
        limit = 2 ** (bits - 1)
        self.values = torch.randint(-limit, limit, (rows, columns), generator=generator, dtype=torch.int8)
        self.values[:, 0] = -limit
        scales = (1e-6 * torch.randn(rows, columns // group_size, generator=generator)).bfloat16().float()
        self.scales = scales if is_signed else scales.abs()
        self.integer_format = IntegerFormat(bits, group_size)

    def dequantize(self, rows):
        return self.values[rows] * self.scales[rows].repeat_interleave(self.integer_format.group_size, dim=1)

    def integers(self, rows):
        return Integers(self.values[rows], self.scales[rows], self.integer_format.bits)


@pytest.mark.parametrize("group_size", [32, 64, "row"])
def test_table_of_4_bits_gives_its_embeddings_exactly_with_scales_below_float16s_range(kept, tmp_path, group_size):
    matrix = Symmetric(4, 128 if group_size == "row" else group_size)
    checkpoint = tiny.opened(kept.checkpoint, whole=False)
    checkpoint = dataclasses.replace(checkpoint, spec=dataclasses.replace(checkpoint.spec, hidden_size=128))
    table = Keeper({EMBEDDING: Weight(matrix)}).table(EMBEDDING, 4.0)
    write_embedder_of(table, checkpoint, ConvertOptions(**SHAPES), tmp_path / "graph")
    assert np.array_equal(embeddings((tmp_path / "graph").read_bytes(), range(8)), 4 * matrix[...].numpy())


def mapped(matrices, mapping):
    """What the keeper makes of the matrix that `mapping` makes of some others, that matrix in float, and the note."""
    weights = {name: Weight(matrix) for name, matrix in matrices.items()}
    keeper = Keeper(weights)
    floats = mapping(lambda name: weights[name].rows())
    (rows,) = keeper.matrices(lambda read: {"fused": mapping(read)}, {"fused": floats})["fused"]
    return rows, floats, keeper.note()


ORDER = torch.randperm(16, generator=torch.Generator().manual_seed(0))


def interleaved(read):
    return torch.cat([read("first") * 0.3, read("second") * torch.linspace(1, 2, 8)[:, None]])[ORDER]


@pytest.mark.parametrize(
    ("first", "second", "bits", "blocks"),
    [
        (Symmetric(4, 32), Symmetric(4, 64), 4, (4,)),
        (Symmetric(3, 128), Symmetric(4, 128), 4, (4,)),
        (Symmetric(8, 64, is_signed=False), Symmetric(8, 128, is_signed=False), 8, (4,)),
        (Symmetric(8, 128, is_signed=False), Symmetric(6, 128, is_signed=False), 8, ()),
    ],
)
def test_fused_permuted_and_scaled_rows_keep_their_integers(first, second, bits, blocks):
    rows, floats, note = mapped({"first": first, "second": second}, interleaved)
    assert rows.values.equal(torch.cat([first.values, second.values])[ORDER])
    assert (rows.bits, rows.scales.shape[1:]) == (bits, blocks)
    torch.testing.assert_close(rows.dequantized(), floats, rtol=1e-6, atol=0)
    assert "rounded" not in note


@pytest.mark.parametrize(
    ("matrix", "mapping"),
    [
        (Symmetric(6, 16), lambda read: read("odd")),
        (Symmetric(8, 32), lambda read: read("odd")),  # -128 cannot take its scale's sign
        (Symmetric(4, 32), lambda read: read("odd").roll(32, dims=1)),
        (Symmetric(4, 8, columns=40), lambda read: read("odd")),
        (torch.randn(8, 64), lambda read: read("odd")),
    ],
)
def test_matrix_whose_integers_do_not_fit_gets_8_bits_and_is_named(matrix, mapping):
    rows, floats, note = mapped({"odd": matrix}, mapping)
    assert rows.bits == 8
    assert 0 < (rows.dequantized() - floats).norm() < 0.01 * floats.norm()
    assert note.endswith("are rounded to 8 bits: odd.")


@pytest.mark.parametrize(
    ("matrix", "options", "quantize", "keeps", "says"),
    [
        (torch.zeros(8, 32), {}, "int8", False, None),
        (Symmetric(4, 32), {}, "int4", True, None),
        (Symmetric(4, 32), {"quantize": "int4"}, "int4", True, None),
        (Symmetric(5, 32), {}, "int8", True, None),
        (Symmetric(8, 32), {"quantize": "int8"}, "int8", True, None),
        (Symmetric(4, 32), {"quantize": "none"}, "none", False, None),
        (Symmetric(4, 32), {"quantize": "int8"}, "int8", False, "as --quantize int8 asks"),
        (Symmetric(8, 32), {"quantize": "a16w8"}, "a16w8", False, "one scale for each row"),
        (Symmetric(8, 128), {"quantize": "a16w8"}, "a16w8", True, None),
        (Symmetric(4, 128), {"quantize": "a16w4", "calibration": "prompts.jsonl"}, "a16w4", True, None),
        (Symmetric(4, 128), {"quantize": "a16w8"}, "a16w8", False, "can keep their integers, as a16w4"),
        (Symmetric(4, 32), {"requantize": True}, "int4", False, "as --requantize asks"),
        (Symmetric(6, 16), {}, "int8", False, "most are not symmetric integers"),
    ],
)
def test_integers_are_kept_unless_other_bits_are_asked_for(matrix, options, quantize, keeps, says):
    weights = {"model.layers.0.mlp.up_proj.weight": Weight(matrix), EMBEDDING: Weight(torch.zeros(1000, 32))}
    choice = choose(weights, ConvertOptions(**options))
    assert choice[:2] == (quantize, keeps)
    assert says in choice.note if says else choice.note is None


def test_gguf_file_of_floats_is_not_said_to_be_rounded_again():
    halves = GgmlMatrix(np.zeros((8, 64), np.uint8), gguf.GGMLQuantizationType.BF16)
    assert choose({"up": Weight(halves)}, ConvertOptions()) == ("int8", False, None)


def test_calibration_is_refused_where_it_would_change_nothing():
    with pytest.raises(lx.Error, match="add --requantize"):
        choose({"up": Weight(Symmetric(4, 32))}, ConvertOptions(calibration="prompts.jsonl"))
