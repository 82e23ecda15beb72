"""compressed-tensors, GPTQ, AWQ and FP8 checkpoints give the weights that their makers' libraries do.

data/quantized_matrices.safetensors has a random matrix in each format, with its quantization_config as metadata. They
were packed by compressed-tensors 0.21, AutoGPTQ 0.7.1 and AutoAWQ 0.2.9. `expected` is what the first decompresses, and
what the other two were given to pack.
"""

import json

import pytest
import safetensors.torch
import torch

import litert_executor as lx
from converters import resources
from converters.checkpoint.source import Source, find_checkpoint
from converters.checkpoint.weights import Weight, read_weights
from tests import families
from tests.tiny import STORED, Converted, opened, random_tokens

MATRICES = STORED / "quantized_matrices.safetensors"
# The bits and the group size of those that are symmetric integers.
FORMATS = {
    "w4 groups": (4, 32),
    "w4 channels": (4, 60),
    "w4 in bytes": (4, 32),
    "w8 packed": (8, 32),
    "w8 channels": (8, 64),
    "gptq": (4, 32),
    "gptq 2 bits": (2, 32),
    "gptq 8 bits": (8, 64),
} | dict.fromkeys(
    [
        *("w4 zero points", "w3 zero points", "w8 tensor zero point", "fp8 tensor", "fp8 channels", "fp8 blocks"),
        *("nvfp4", "gptq zero points", "gptq act-order", "gptq 3 bits", "gptq v2", "awq"),
    ]
)


def stored(name):
    """Returns a matrix's quantization_config, its tensors, and its float weights."""
    with safetensors.safe_open(MATRICES, "pt") as file:
        keys = file.keys()
        parts = {key.partition("/")[2]: file.get_tensor(key) for key in keys if key.startswith(f"{name}/")}
        expected = parts.pop("expected")
        return json.loads(file.metadata()[name]), parts, expected


def read(folder, config, parts):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    safetensors.torch.save_file({f"up.{name}": part for name, part in parts.items()}, folder / "model.safetensors")
    weights = read_weights(folder, is_tied=False, is_multimodal=False)
    assert list(weights) == ["up.weight"]
    return weights["up.weight"]


@pytest.mark.parametrize("name", FORMATS)
def test_rows_and_integers_are_those_of_the_makers_library(tmp_path, name):
    config, parts, expected = stored(name)
    weight = read(tmp_path, config, parts)
    rounding = 2**-7 if name == "nvfp4" else 0  # the library returns that in bfloat16
    for which in (..., slice(3, 9), torch.tensor([9, 0, 9])):
        torch.testing.assert_close(weight.rows(which), expected[which], rtol=rounding, atol=0)
    assert weight.columns(slice(8, 24)).rows().equal(weight.rows()[:, 8:24])

    assert weight.integer_format == FORMATS[name]
    integers = weight.integers(slice(3, 9))
    if FORMATS[name] is None:
        assert integers is None
    else:
        bits, group_size = FORMATS[name]
        assert integers.values.dtype == torch.int8 and integers.bits == bits
        assert -(2 ** (bits - 1)) <= int(integers.values.min()) and int(integers.values.max()) < 2 ** (bits - 1)
        assert (integers.values * integers.scales.repeat_interleave(group_size, dim=1)).equal(expected[3:9])


def test_compressed_tensors_with_act_order_takes_each_columns_own_scale(tmp_path):
    config, parts, _ = stored("w4 in bytes")
    groups = torch.arange(64, dtype=torch.int32) % 2
    weight = read(tmp_path, config, parts | {"weight_g_idx": groups})
    assert weight.rows().equal(parts["weight"] * parts["weight_scale"].repeat(1, 32))
    assert weight.integers() is None


def test_gptq_zero_point_of_0_does_not_change_its_neighbour(tmp_path):
    config, parts, _ = stored("gptq v2")
    parts["qzeros"] &= ~0xF0
    expected = read(tmp_path, config, parts).rows()
    parts["qzeros"] -= 0x11111111  # as GPTQModel makes the first format from the second
    assert read(tmp_path, config | {"checkpoint_format": "gptq"}, parts).rows().equal(expected)


@pytest.mark.parametrize(("name", "block"), [("fp8 tensor", None), ("fp8 blocks", [4, 16])])
def test_fp8_method_multiplies_by_its_inverse_scales_and_drops_those_of_activations(tmp_path, name, block):
    _, parts, expected = stored(name)
    parts |= {"weight_scale_inv": parts.pop("weight_scale").squeeze(), "activation_scale": torch.tensor(0.5)}
    assert read(tmp_path, {"quant_method": "fp8", "weight_block_size": block}, parts).rows().equal(expected)


def test_lora_is_added_to_quantized_rows_which_then_have_no_integers(tmp_path):
    config, parts, expected = stored("gptq")
    weight = Weight(read(tmp_path, config, parts).stored, lora=(torch.ones(32, 1), torch.ones(1, 64)))
    assert weight.rows().equal(expected + 1)
    assert (weight.integer_format, weight.integers()) == (None, None)


def test_memory_is_estimated_from_the_unpacked_weights(tmp_path):
    config, parts, expected = stored("gptq")
    read(tmp_path, config, parts)
    assert resources._weight_counts(Source(tmp_path))["up.qweight"] == expected.numel()


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("gptq", lambda config, parts: parts.pop("scales"), "lacks 'scales'"),
        ("gptq", lambda config, parts: config.update(bits=8), "of 4 bits"),
        ("gptq", lambda config, parts: config.update(group_size=16), "scales of the shape"),
        ("gptq", lambda config, parts: parts["g_idx"].add_(1), "g_idx does not fit"),
        ("awq", lambda config, parts: config.update(quant_method="gptq"), "GPTQ's tensors"),
        ("fp8 tensor", lambda config, parts: parts.pop("weight_scale"), "lacks 'weight_scale'"),
        ("w8 channels", lambda config, parts: parts.update(weight=parts["weight"].float()), "weight is torch.float32"),
    ],
)
def test_tensors_that_do_not_fit_their_config_are_refused(tmp_path, name, spoil, cause):
    config, parts, _ = stored(name)
    spoil(config, parts)
    with pytest.raises(lx.Error, match=f"up does not fit the quantization_config.*{cause}"):
        read(tmp_path, config, parts)


def compressed(**changes):
    return {"quantization_config": stored("w4 groups")[0] | changes}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "by bitsandbytes"),
        ({"quantization_config": {"load_in_4bit": True}}, "by bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "by MLX"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "GEMV"}}, "version gemv"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "format marlin"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "Model Optimizer's NVFP4"),
        (compressed(format="mxfp4-pack-quantized"), "format mxfp4-pack-quantized"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "format sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transforms"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, "GPTQ with 5 bits"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": "128"}}, "malformed"),
        ({"quantization_config": "gptq"}, "malformed"),
    ],
)
def test_other_quantizations_are_refused_by_name_before_any_weight_is_read(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    with pytest.raises(lx.Error, match=cause):
        find_checkpoint(str(tmp_path))


def test_whole_fp8_checkpoint_gives_the_logits_of_its_dequantized_weights(tmp_path):
    folder = families.save_checkpoint(tmp_path, "gemma3", multimodal=True)
    oracle = Converted(folder, bundle=None)
    floats = safetensors.torch.load_file(folder / "model.safetensors")
    quantized = dict(floats)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        scales = floats[name].abs().amax(dim=1, keepdim=True) / 448
        values = (floats[name] / scales).to(torch.float8_e4m3fn)
        floats[name] = values.float() * scales
        quantized |= {name: values, f"{name}_scale": scales, name.replace("weight", "input_scale"): torch.ones(1)}
    safetensors.torch.save_file(floats, folder / "model.safetensors")
    expected = oracle.logits(random_tokens(20))

    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(quantized, folder / "model.safetensors")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    logits = opened(folder, whole=False).model(torch.tensor([random_tokens(20)])).logits[0, -1]
    torch.testing.assert_close(logits, torch.from_numpy(expected), atol=1e-4, rtol=0)


def test_bias_that_the_model_lacks_is_accepted_only_if_it_is_zero_as_autogptq_writes_it(tmp_path):
    path = families.save_checkpoint(tmp_path, "qwen2") / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    name = "model.layers.0.mlp.down_proj.bias"
    safetensors.torch.save_file(weights | {name: torch.zeros(48)}, path)
    assert name not in opened(tmp_path).weights
    safetensors.torch.save_file(weights | {name: torch.ones(48)}, path)
    with pytest.raises(lx.Error, match=f"unexpected, the first being {name}"):
        opened(tmp_path)
