"""Each step of quantization, compared with plain rounding and float results; and the KV cache's range."""

import dataclasses

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, score
from converters.modeling.layer import run_layer
from converters.modeling.weights import Weights
from converters.quantize import calibration, recipe
from converters.quantize.distance import Distance
from converters.quantize.recipe import to_int4, to_int8
from converters.quantize.rescaling import centred_head, smooth_layer
from converters.quantize.rotation import rotate_layer
from tests.catalogue import convert_in_process
from tests.tiny import CONTEXT, Converted, opened, random_tokens, save_checkpoint


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999), rows=st.integers(1, 9), blocks=st.integers(1, 4), size=st.sampled_from([0, 1e-5, 1, 300])
)
def test_int4_fits_its_range_with_scales_that_are_exact_in_float16_and_bfloat16(seed, rows, blocks, size):
    weight = size * torch.randn(rows, 32 * blocks, generator=torch.Generator().manual_seed(seed))
    rounded = to_int4(weight, [torch.eye(32 * blocks)])
    assert rounded.values.min() >= -8 and rounded.values.max() <= 7 and rounded.scales.min() > 0
    assert rounded.scales.equal(rounded.scales.half().float())
    assert rounded.scales.equal(rounded.scales.bfloat16().float())
    assert (rounded.dequantized() - weight).norm() <= 0.14 * weight.norm()
    assert (to_int8(weight).dequantized() - weight).abs().max() <= weight.abs().max() / 253


def test_clipping_beats_the_full_range_and_gptq_beats_clipping_on_new_inputs(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(calibration, "_CHANNELS_PER_COVARIANCE", 64)
    weight = torch.randn(40, 128)
    mixing = torch.randn(8, 128)
    seen, new = (torch.randn(500, 8) @ mixing + 0.3 * torch.randn(500, 128) for _ in range(2))
    stats = calibration.InputStats(with_covariances=True)
    stats.update(seen)
    stats.damp()
    blocks = weight.reshape(-1, 32)
    scales = blocks.abs().amax(1, keepdim=True) / 7
    plain = ((blocks / scales).round() * scales).reshape(weight.shape)
    clipped = to_int4(weight, [torch.eye(128)]).dequantized()
    gptq = to_int4(weight, stats.covariances).dequantized()
    assert relative_error(clipped, weight) < 0.95 * relative_error(plain, weight)
    assert relative_error(new @ gptq.T, new @ weight.T) < 0.5 * relative_error(new @ clipped.T, new @ weight.T)


@pytest.mark.parametrize("inputs", [50, 128])
def test_gptq_in_8_bits_beats_the_nearest_values_on_new_inputs_of_any_size(monkeypatch, inputs):
    torch.manual_seed(0)
    monkeypatch.setattr(calibration, "_CHANNELS_PER_COVARIANCE", 64)
    weight = torch.randn(40, inputs)
    mixing = torch.randn(8, inputs)
    seen, new = (torch.randn(500, 8) @ mixing + 0.3 * torch.randn(500, inputs) for _ in range(2))
    stats = calibration.InputStats(with_covariances=True)
    stats.update(seen)
    stats.damp()
    gptq, nearest = to_int8(weight, stats.covariances), to_int8(weight)
    gptq_error, nearest_error = (relative_error(new @ one.dequantized().T, new @ weight.T) for one in (gptq, nearest))
    assert gptq_error < 0.6 * nearest_error
    assert gptq.values.min() >= -127 and gptq.scales.equal(nearest.scales)


def test_gptq_keeps_the_first_tokens_output_far_closer_than_the_others():
    torch.manual_seed(0)
    weight = torch.randn(200, 64)
    rows = torch.randn(2000, 64)
    rows[0] *= 0.01  # however small it is
    stats = calibration.InputStats(with_covariances=True)
    stats.update(rows)
    stats.damp()
    rounded = to_int4(weight, stats.covariances).dequantized()
    first, others = (relative_error(part @ rounded.T, part @ weight.T) for part in (rows[:1], rows[1:]))
    assert first < 0.65 * others


class Int8Weights(Weights):
    """Rounds as XNNPACK does: weights by row, and activations by row."""

    def linear(self, name, rows):
        rounded = dataclasses.replace(self, tensors=self.tensors | {name: to_int8(self.tensors[name]).dequantized()})
        return Weights.linear(rounded, name, to_int8(rows[0]).dequantized()[None])


def test_smoothing_keeps_the_float_result_and_reduces_the_error_beside_large_channels(converted):
    checkpoint = opened(converted["llama3"].checkpoint)  # it has biases
    spec = checkpoint.spec
    prologue = Weights({}, spec.epsilon)
    tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, 0, checkpoint.read)
    for producer, readers in (("attention_norm", ["qkv"]), ("mlp_norm", ["gate", "up"]), ("up", ["down"])):
        tensors[producer][3] *= 60
        for reader in readers:
            tensors[reader][:, 3] /= 60

    def result(kind):
        run = calibration.begin_pass(checkpoint, prologue, random_tokens(30))
        run.advance(lambda inputs: run_layer(spec.layers[0], kind(tensors, spec.epsilon), inputs))
        return run.hidden

    expected = result(Weights)
    before = result(Int8Weights)
    stats = recipe.stats_to_collect(spec, 0, "int8")
    calibration.Calibration(checkpoint, prologue, [random_tokens(99)]).advance(spec.layers[0], tensors, stats)
    smooth_layer(tensors, stats, "int8")
    assert relative_error(result(Weights), expected) < 1e-5
    assert relative_error(result(Int8Weights), expected) < 0.4 * relative_error(before, expected)


def test_rotation_keeps_the_float_result_and_reduces_the_error_beside_large_weights(converted):
    checkpoint = opened(converted["phi3"].checkpoint)
    spec = checkpoint.spec
    prologue = Weights({}, spec.epsilon)

    def result(tensors):
        run = calibration.begin_pass(checkpoint, prologue, random_tokens(30))
        before = run.hidden
        run.advance(lambda inputs: run_layer(spec.layers[0], Weights(tensors, spec.epsilon), inputs))
        return run.hidden - before

    exact, errors = [], []
    for is_rotated in (False, True):
        tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, 0, checkpoint.read)
        generator = torch.Generator().manual_seed(0)
        for name in ("output", "up"):  # heavy tails, as real weights have
            tensors[name] *= torch.randn(tensors[name].shape, generator=generator).exp()
        stats = recipe.stats_to_collect(spec, 0, "a16w4")
        calibration.Calibration(checkpoint, prologue, [random_tokens(99)]).advance(spec.layers[0], tensors, stats)
        for input_stats in stats.values():
            input_stats.damp()
        if is_rotated:
            rotate_layer(tensors, stats)
        exact.append(result(tensors))
        rounded = recipe.int4_matrices(recipe.quantize_weights(tensors, stats, "a16w4"))
        tensors |= {name: rounded[name].dequantized() for name in ("output", "up")}
        errors.append(relative_error(result(tensors), exact[-1]))
    assert relative_error(*exact) < 1e-5
    assert errors[1] < 0.7 * errors[0]


def test_centred_lm_head_gives_the_same_logits_and_rounds_better(grouped):
    spec = opened(grouped.checkpoint).spec
    torch.manual_seed(0)
    head = torch.randn(320, 48) + 5 * torch.randn(48)
    hidden = torch.randn(1, 60, 48) + 5 * torch.randn(48)
    plain = {HEAD: head, "norm": torch.ones(48)}
    states = Weights(plain, spec.epsilon).norm(None, hidden)[0]
    new_head = centred_head(lambda: (chunk.clone() for chunk in head.split(100)), states.split(30), "int8")
    centred = plain | new_head.vectors | {HEAD: torch.cat(list(new_head.chunks()))}
    exact, rounded, plainly_rounded = (
        score(spec, kind(tensors, spec.epsilon), hidden)["logits"][0]
        for kind, tensors in ((Weights, centred), (Int8Weights, centred), (Int8Weights, plain))
    )
    assert relative_error(exact, states @ head.T) < 1e-5
    assert relative_error(rounded, exact) < 0.2 * relative_error(plainly_rounded, exact)


def test_distance_is_the_mean_kl_divergence_and_the_share_of_top_tokens():
    expected = torch.tensor([[0.6, 0.4], [0.9, 0.1]])
    found = torch.tensor([[0.25, 0.75], [0.9, 0.1]])
    distance = Distance.between(expected.log(), found.log() + 3)
    assert distance == pytest.approx(((0.6 * np.log(0.6 / 0.25) + 0.4 * np.log(0.4 / 0.75)) / 2, 0.5), abs=1e-6)


def test_held_out_text_is_not_calibrated_on_and_prompts_are_taken_up_to_the_limit(grouped):
    checkpoint = opened(grouped.checkpoint)
    calibrated = "".join(map(grouped.text, calibration.built_in_texts(checkpoint, "int4")))
    probed = grouped.text(calibration.probe_text(checkpoint))
    assert grouped.text(calibration.held_out_text(checkpoint)[-30:]) not in calibrated + probed
    assert probed[-60:] not in calibrated
    taken = list(calibration.prompt_texts(checkpoint, ["hi", *["x" * 900] * 40]))
    assert taken[0] == grouped.chat_tokens("hi")
    assert calibration.MAX_PROMPT_TOKENS - 768 < sum(map(len, taken)) <= calibration.MAX_PROMPT_TOKENS


def rescaled_model(folder, larger, smaller, factor):
    """Converts to int8 an equivalent model in which one projection's outputs are `factor` times larger."""
    path = save_checkpoint(folder / "model", "grouped") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    weights[f"model.layers.1.self_attn.{larger}.weight"] *= factor
    weights[f"model.layers.1.self_attn.{smaller}.weight"] /= factor
    safetensors.torch.save_file(weights, path)
    model = Converted(path.parent, folder / "m.litertlm")
    convert_in_process(model, "int8", (CONTEXT, (4,), (16,), (CONTEXT,)))
    return model


@pytest.mark.extended
@pytest.mark.parametrize(
    ("larger", "smaller", "factor"), [("k_proj", "q_proj", 1e6), ("v_proj", "o_proj", 1e6), ("k_proj", "q_proj", 1e-9)]
)
def test_model_whose_cache_is_out_of_range_gets_a_float32_one(tmp_path, larger, smaller, factor):
    model = rescaled_model(tmp_path, larger, smaller, factor)
    tokens = random_tokens(40)
    with lx.load(model.bundle) as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.98


def test_key_beyond_the_range_that_the_converter_saw_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.main_model._MAX_KV_PEAK", np.inf)  # as in a bundle of an earlier release
    with lx.load(rescaled_model(tmp_path, "k_proj", "q_proj", 1e6).bundle) as llm:
        for _ in range(2):
            with pytest.raises(lx.Error, match=r"beyond the range of the float16 KV cache.*--quantize none"):
                llm.generate(random_tokens(40), max_tokens=1)
