"""Checkpoints and options that cannot be converted are refused by name, and leave no file behind."""

import json
import shutil
import types

import psutil
import pytest
import safetensors.torch
import torch
import transformers

import litert_executor as lx
from converters import resources
from converters.checkpoint.source import Source
from tests.command import refusal
from tests.tiny import SHAPE_FLAGS, opened, save_checkpoint


@pytest.fixture
def checkpoint(converted, tmp_path):
    return shutil.copytree(converted["llama3"].checkpoint, tmp_path / "checkpoint")


def configure(checkpoint, changes):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refused_conversion(source, tmp_path, *flags, **settings):
    """Returns the error message, and checks that the bundle that was at the output path survives."""
    output = tmp_path / "out" / "m.litertlm"
    output.parent.mkdir()
    output.write_bytes(b"old")
    message = refusal("convert", source, "-o", output, *flags, **settings)
    assert [(path, path.read_bytes()) for path in output.parent.iterdir()] == [(output, b"old")]
    return message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type to 'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
    ],
)
def test_unsupported_config_is_refused_by_name(checkpoint, tmp_path, changes, cause):
    configure(checkpoint, changes)
    assert cause in refused_conversion(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("config.json", "no config.json"),
        ("model*", "no model.safetensors"),
        ("model-00002*", "lacks the shard model-00002"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_missing_file_is_named(checkpoint, tmp_path, pattern, cause):
    for path in list(checkpoint.glob(pattern)):
        path.unlink()
    assert cause in refused_conversion(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantize", "int3"], "one of none, int8, int4"),
        (["--context", "0"], "--context must be"),
        (["--widths", "4,x"], "not a list of whole numbers"),
        (["--widths", "0"], "--widths must be"),
        (["--widths", "1"], "a width above 1"),
        (["--cache-sizes", "4096"], "context of 2,048"),
        (["--context", "64", "--prefill-lengths", "128"], "from 1 to 64"),
        (["--widths", ",".join(map(str, range(2, 60)))], "the limit is 100"),
    ],
)
def test_option_out_of_range_is_refused(checkpoint, tmp_path, flags, cause):
    assert cause in refused_conversion(checkpoint, tmp_path, *flags)


def test_output_that_cannot_be_written_is_refused(checkpoint, tmp_path):
    assert "cannot be written" in refusal("convert", checkpoint, "-o", tmp_path / "no" / "m.litertlm")
    assert "not a file" in refusal("convert", checkpoint, "-o", tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "are missing"),
        ({"attention_bias": False}, "are unexpected"),
        ({"intermediate_size": 64}, "are mismatched"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(checkpoint, changes, cause):
    configure(checkpoint, changes)
    with pytest.raises(lx.Error, match=cause):
        opened(checkpoint)


def test_model_with_another_head_is_refused_by_its_weights(grouped, tmp_path):
    transformers.LlamaForSequenceClassification(grouped.model.config).save_pretrained(tmp_path)
    with pytest.raises(lx.Error, match=r"unexpected, the first being score\.weight"):
        opened(tmp_path)


def test_lack_of_memory_or_disk_is_found_before_the_work(checkpoint, tmp_path, monkeypatch):
    resources.check_room_to_convert(Source(checkpoint), "int8", tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    resources.check_room_to_convert(Source(checkpoint), "int8", tmp_path)
    with pytest.raises(OSError, match=r"No space left.*needs 1 MB"):
        resources.check_room_to_convert(Source(checkpoint), "none", tmp_path)

    (tmp_path / "memory.max").write_text("300000000\n")
    monkeypatch.setattr(resources, "_CGROUP_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=0))
    with pytest.raises(lx.Error, match=r"GB of memory, and 0\.3 GB are available"):
        resources.check_room_to_convert(Source(checkpoint), "int8", tmp_path)


def test_two_gigabytes_are_room_for_int8_but_not_for_int4_with_the_layers_of_a_real_model(tmp_path, monkeypatch):
    """SmolLM2-1.7B was measured at 1.4 and 2.7 GB."""
    monkeypatch.setattr(
        resources, "_weight_counts", lambda source: {"model.layers.0.all": 2048 * (4 * 2048 + 3 * 8192)}
    )
    monkeypatch.setattr(resources, "available_memory", lambda: 2e9)
    resources.check_room_to_convert(Source(tmp_path), "int8", tmp_path)
    with pytest.raises(lx.Error, match=r"needs about 2\.\d GB of memory"):
        resources.check_room_to_convert(Source(tmp_path), "int4", tmp_path)


def test_damaged_weights_are_refused(checkpoint):
    shard = next(checkpoint.glob("model-00001*"))
    weights = safetensors.torch.load(shard.read_bytes())
    safetensors.torch.save_file({name: weight / 0 for name, weight in weights.items()}, shard, {"format": "pt"})
    with pytest.raises(lx.Error, match="NaN or infinity"):
        opened(checkpoint).fingerprint  # noqa: B018 - it reads the weights
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(lx.Error, match="cannot be loaded"):
        opened(checkpoint)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("generation_config.json", "{", "cannot be read as JSON"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
        ("model.safetensors.index.json", '{"weight_map": []}', "no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": 1}}', "no weight_map"),
    ],
)
def test_malformed_file_is_named(checkpoint, tmp_path, name, content, cause):
    (checkpoint / name).write_text(content)
    message = refused_conversion(checkpoint, tmp_path)
    assert name in message and cause in message


def test_settings_that_would_change_greedy_text_are_found(checkpoint):
    settings = {"repetition_penalty": 1.1, "suppress_tokens": [5], "min_length": 0, "bad_words_ids": [], "top_p": 0.9}
    (checkpoint / "generation_config.json").write_text(json.dumps(settings))
    assert Source(checkpoint).ignored_settings() == ["repetition_penalty", "suppress_tokens"]


def test_output_may_not_replace_a_shard_of_any_name(checkpoint):
    index = checkpoint / "model.safetensors.index.json"
    shard = next(checkpoint.glob("model-00001*"))
    index.write_text(index.read_text().replace(shard.name, "first.safetensors"))
    renamed = shard.rename(checkpoint / "first.safetensors")
    assert "part of the checkpoint" in refusal("convert", checkpoint, "-o", renamed)


def test_fp8_weights_are_named_though_config_json_is_silent(tmp_path):
    folder = save_checkpoint(tmp_path / "fp8", "sharp")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights |= {name: (weights[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    message = refused_conversion(folder, tmp_path)
    assert "already quantized" in message and "float8_e4m3fn" in message


def test_mlx_adapter_is_named(checkpoint, tmp_path):
    folder = tmp_path / "adapters"
    folder.mkdir()
    config = {"model": str(checkpoint), "fine_tune_type": "lora", "lora_parameters": {"rank": 8, "scale": 20.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    message = refused_conversion(folder, tmp_path)
    assert "is an MLX adapter" in message and "mlx_lm.fuse" in message


@pytest.mark.extended
def test_bundle_that_is_far_from_float_is_refused_unless_that_is_allowed(tmp_path):
    folder = save_checkpoint(tmp_path / "sharp", "sharp")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] *= 300  # every rounding error then changes the likeliest token outright
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    message = refused_conversion(folder, tmp_path, *SHAPE_FLAGS)
    assert "Use --quantize none, or convert with --allow-inaccurate" in message
    with lx.load(lx.convert(folder, tmp_path / "m.litertlm", context=128, allow_inaccurate=True)) as llm:
        assert llm.generate([5], max_tokens=1).finish_reason
