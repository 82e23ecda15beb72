"""Each step of the recipes, against plain rounding and arithmetic."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.checkpoint.reference import begin_pass
from converters.modeling import weight_mapping
from converters.modeling.decoder import HEAD, score
from converters.modeling.layer import Weights, run_layer
from converters.quantize import calibration, recipe, texts
from converters.quantize.distance import Distance
from converters.quantize.rounding import in_int4, in_int8
from converters.quantize.smoothing import centred_head, smooth_layer
from tests.tiny import opened, random_tokens


def dequantized(rows):
    scales = rows.scales.reshape(len(rows.values), -1)
    return rows.values * scales.repeat_interleave(rows.values.shape[1] // scales.shape[1], dim=1)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999), rows=st.integers(1, 9), blocks=st.integers(1, 4), size=st.sampled_from([0, 1e-5, 1, 300])
)
def test_int4_fits_its_range_with_scales_that_both_kinds_of_half_hold(seed, rows, blocks, size):
    weight = size * torch.randn(rows, 32 * blocks, generator=torch.Generator().manual_seed(seed))
    rounded = in_int4(weight, [torch.eye(32 * blocks)])
    assert rounded.values.min() >= -8 and rounded.values.max() <= 7 and rounded.scales.min() > 0
    assert rounded.scales.equal(rounded.scales.half().float()) and rounded.scales.equal(
        rounded.scales.bfloat16().float()
    )
    assert (dequantized(rounded) - weight).norm() <= 0.14 * weight.norm()
    assert (dequantized(in_int8(weight)) - weight).abs().max() <= weight.abs().max() / 253


def test_clipping_beats_the_full_range_and_gptq_beats_clipping_on_new_inputs(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(calibration, "_GROUP", 64)
    weight, mixing = torch.randn(40, 128), torch.randn(8, 128)
    seen, new = (torch.randn(500, 8) @ mixing + 0.3 * torch.randn(500, 128) for _ in range(2))
    inputs, blocks = calibration.Inputs(with_covariances=True), weight.reshape(-1, 32)
    inputs.note(seen)
    steps = blocks.abs().amax(1, keepdim=True) / 7
    plain = ((blocks / steps).round() * steps).reshape(weight.shape)
    clipped, gptq = (dequantized(in_int4(weight, one)) for one in ([torch.eye(128)], inputs.covariances))
    assert error(clipped, weight) < 0.95 * error(plain, weight)
    assert error(new @ gptq.T, new @ weight.T) < 0.5 * error(new @ clipped.T, new @ weight.T)


class InInt8(Weights):
    """Rounds as XNNPACK does: weights by row, and activations by row."""

    def linear(self, name, rows):
        rounded = dataclasses.replace(self, tensors=self.tensors | {name: dequantized(in_int8(self.tensors[name]))})
        return Weights.linear(rounded, name, dequantized(in_int8(rows[0]))[None])


def test_smoothing_keeps_the_float_result_and_mends_rounding_beside_large_channels(converted):
    checkpoint = opened(converted["llama3"].checkpoint)  # it has biases
    spec, opening = checkpoint.spec, Weights({}, checkpoint.spec.epsilon)
    tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, 0, checkpoint.read)
    for maker, readers in (("attention_norm", ["qkv"]), ("mlp_norm", ["gate", "up"]), ("up", ["down"])):
        tensors[maker][3] *= 60
        for reader in readers:
            tensors[reader][:, 3] /= 60

    def result(kind):
        run = begin_pass(checkpoint, opening, random_tokens(30))
        run.advance(lambda inputs: run_layer(spec.layers[0], kind(tensors, spec.epsilon), inputs))
        return run.hidden

    expected, before, inputs = result(Weights), result(InInt8), recipe.inputs_to_watch(spec, 0, "int8")
    calibration.Calibration(checkpoint, opening, [random_tokens(99)]).advance(spec.layers[0], tensors, inputs)
    smooth_layer(tensors, inputs)
    assert error(result(Weights), expected) < 1e-5
    assert error(result(InInt8), expected) < 0.4 * error(before, expected)


def test_centred_lm_head_gives_the_same_logits_and_rounds_better(grouped):
    spec = opened(grouped.checkpoint).spec
    torch.manual_seed(0)
    head, hidden = torch.randn(320, 48) + 5 * torch.randn(48), torch.randn(1, 60, 48) + 5 * torch.randn(48)
    plain = {HEAD: head, "norm": torch.ones(48)}
    states = Weights(plain, spec.epsilon).norm(None, hidden)[0]
    rows, vectors = centred_head(lambda: (chunk.clone() for chunk in head.split(100)), states.split(30))
    centred = plain | vectors | {HEAD: torch.cat(list(rows))}
    exact, rounded, plainly_rounded = (
        score(spec, kind(tensors, spec.epsilon), hidden)["logits"][0]
        for kind, tensors in ((Weights, centred), (InInt8, centred), (InInt8, plain))
    )
    assert error(exact, states @ head.T) < 1e-5
    assert error(rounded, exact) < 0.2 * error(plainly_rounded, exact)


def test_distance_is_the_mean_kl_divergence_and_the_share_of_top_tokens():
    expected, found = torch.tensor([[0.6, 0.4], [0.9, 0.1]]), torch.tensor([[0.25, 0.75], [0.9, 0.1]])
    distance = Distance.between(expected.log(), found.log() + 3)
    assert distance == pytest.approx(((0.6 * np.log(0.6 / 0.25) + 0.4 * np.log(0.4 / 0.75)) / 2, 0.5), abs=1e-6)


def test_held_out_text_is_not_calibrated_on_and_prompts_are_taken_up_to_the_limit(grouped):
    checkpoint = opened(grouped.checkpoint)
    calibrated = "".join(map(grouped.text, texts.built_in_texts(checkpoint, "int4")))
    assert grouped.text(texts.held_out_text(checkpoint)[-30:]) not in calibrated
    taken = list(texts.prompt_texts(checkpoint, ["hi", *["x" * 900] * 40]))
    assert taken[0] == grouped.chat_tokens("hi") and texts.MOST_TOKENS - 768 < sum(map(len, taken)) <= texts.MOST_TOKENS
