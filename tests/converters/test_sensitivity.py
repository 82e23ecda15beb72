"""The estimate of what each matrix's rounding costs, and the choice of those that keep 8 bits."""

import pytest
import torch
import transformers

from converters.export.template import Rows
from converters.modeling import weight_mapping
from converters.modeling.weights import Weights
from converters.quantize import allocation, recipe
from converters.quantize.allocation import Candidate
from converters.quantize.sensitivity import Sensitivity
from tests import families, tiny

MODULES = {"v": "self_attn.v_proj", "gate": "mlp.gate_proj", "down": "mlp.down_proj"}
DRAWS = 8


def with_noise(weight):
    """The weight with a small error, whose rows are independent as those of rounding are."""
    return weight + 0.02 * weight.std() * torch.randn_like(weight)


@pytest.mark.parametrize(
    "kind", ["llama3", "gemma4"]
)  # the first has biases; the second shares caches, and caps logits
def test_estimate_is_near_the_kl_divergence_that_transformers_shows(kind, tmp_path):
    folder = tmp_path / kind
    (tiny if kind in tiny.KINDS else families).save_checkpoint(folder, kind)
    checkpoint = tiny.opened(folder)
    spec = checkpoint.spec
    tokens = tiny.random_tokens(60)
    prologue = Weights(weight_mapping.prologue_weights(spec, checkpoint.read), spec.epsilon)
    sensitivity = Sensitivity(checkpoint, prologue, tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def log_probabilities():
        return model(torch.tensor([tokens])).logits[0, 1:].double().log_softmax(dim=1)

    exact = log_probabilities()
    torch.manual_seed(0)
    index = max(
        index
        for index, layer in enumerate(spec.layers[:-1])
        if layer.is_local == spec.is_local and not layer.shares_cache
    )
    tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, index, checkpoint.read)
    recipe.split_values(spec.layers[index], tensors)
    for name, module in MODULES.items():
        (weight,) = (value for key, value in model.named_parameters() if key.endswith(f".{index}.{module}.weight"))
        measured = estimated = 0
        for _ in range(DRAWS):
            weight.copy_(with_noise(tensors[name]))
            measured += float((exact.exp() * (exact - log_probabilities())).sum(dim=1).mean())
            estimated += sensitivity.divergences(index, tensors, {name: Rows(weight, torch.ones(len(weight)))})[name]
        weight.copy_(tensors[name])
        assert estimated == pytest.approx(measured, rel=0.35), name


def test_eight_bits_go_to_the_most_divergence_for_each_weight_and_to_gate_and_up_together():
    tensors = {"v": torch.empty(10), "qk": torch.empty(120), "gate": torch.empty(20), "up": torch.empty(20)}
    candidates = [
        *allocation.layer_candidates(0, tensors, {"v": 1.0, "qk": 9.0, "gate": 0.0, "up": 3.5}),
        *allocation.layer_candidates(1, tensors, {"v": 0.1, "qk": 1.0, "gate": 0.1, "up": 0.1}),
    ]
    # The budget is 85 weights. Layer 0's queries and keys rank third, and do not fit.
    assert allocation.choose_int8(candidates) == {0: ["v", "gate", "up"], 1: ["v"]}


@pytest.mark.parametrize(("millions", "chosen"), [(100, 25), (400, 64), (2000, 200)])
def test_share_that_keeps_8_bits_falls_from_a_quarter_to_a_tenth(millions, chosen):
    candidates = [Candidate(layer, ("down",), 1_000_000, 1.0) for layer in range(millions)]
    assert len(allocation.choose_int8(candidates)) == chosen
