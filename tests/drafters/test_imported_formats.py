"""An imported drafter in its maker's own format, and one that does not fit."""

import io

import numpy as np
import pytest

import litert_executor as lx
from converters.convert import Job, replace_head
from converters.reports import Reports
from drafters.config import DraftConfig
from tests import command, tiny
from tests.drafters.imported import rewritten
from tests.drafters.test_imported import assert_drafts_as_the_oracle, in_torch

pytestmark = pytest.mark.slow


def in_makers_format(architecture, **settings):
    """The layers' config is the whole config there."""
    return lambda config: config["transformer_layer_config"] | {"architectures": [architecture], **settings}


def as_midlayer(weights):
    kept = {name: weight for name, weight in weights.items() if not name.startswith("embed_tokens")}
    return {name.replace("layers.0.", "midlayer."): weight for name, weight in kept.items()}


def interleaved(weights):
    """Puts the two channels that rotate together side by side, in each head of 16."""
    order = np.arange(16).reshape(2, 8).T.ravel()
    return {
        name: weight.reshape(-1, 16, *weight.shape[1:])[:, order].reshape(weight.shape)
        if any(part in name for part in (".q_proj", ".k_proj", ".q_norm", ".k_norm"))
        else weight
        for name, weight in weights.items()
    }


_BLOCK = {"mask_token_id": 300, "target_layer_ids": [0, 2, 3]}
_MARKOV = {"markov_rank": 12, "markov_head_type": "vanilla", "enable_confidence_head": True}
FORMATS = {
    "EAGLE's own": ("eagle3", in_makers_format("LlamaForCausalLM", draft_vocab_size=200), as_midlayer),
    "SpecForge's EAGLE-3": (
        "eagle3",
        in_makers_format("LlamaForCausalLMEagle3", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 2]}),
        as_midlayer,
    ),
    "DeepSpec's EAGLE-3": ("eagle3", in_makers_format("Qwen3Eagle3Model", target_layer_ids=[1, 2, 2]), dict),
    "z-lab's": ("dflash", in_makers_format("DFlashDraftModel", block_size=5, dflash_config=_BLOCK), dict),
    "z-lab's later": (
        "dflash",
        in_makers_format("DFlashDraftModel", num_target_layers=6, dflash_config=_BLOCK | {"block_size": 5}),
        dict,
    ),
    "DeepSpec's DSpark": ("dspark", in_makers_format("Qwen3DSparkModel", block_size=5, **_BLOCK, **_MARKOV), dict),
    "SpecForge's DSpark": (
        "dspark",
        in_makers_format(
            "DSparkDraftModel", block_size=5, dflash_config=_BLOCK | _MARKOV | {"projector_type": "dspark"}
        ),
        dict,
    ),
    "Liquid's": (
        "dspark",
        in_makers_format(
            "Lfm2DSparkDraftModel", block_size=5, dflash_config=_BLOCK, rope_is_neox_style=False, **_MARKOV
        ),
        interleaved,
    ),
}


@pytest.mark.parametrize("maker", FORMATS)
def test_drafter_in_its_makers_format_drafts_as_in_speculators(imported, tmp_path, maker):
    name, config, weights = FORMATS[maker]
    model = imported[name]
    with in_torch(model, rewritten(model.head, tmp_path / "head", config, weights)) as llm:
        assert_drafts_as_the_oracle(llm.executor, model.head, roots=[9])


def test_last_layer_is_tapped_after_the_final_norm_only_where_the_maker_does_so():
    base = {"model_type": "qwen3", "architectures": ["Qwen3DSparkModel"]}
    assert DraftConfig.parse(base | {"target_layer_ids": [-1, 5]}).taps(6) == [0, -1]
    assert DraftConfig.parse(base | {"aux_hidden_state_layer_ids": [0, 6]}).taps(6) == [0, 6]


def with_layers(**changes):
    return lambda config: config | {"transformer_layer_config": config["transformer_layer_config"] | changes}


def with_settings(**changes):
    return lambda config: config | changes


@pytest.mark.parametrize(
    ("name", "config", "weights", "cause"),
    [
        ("eagle3", with_layers(hidden_size=64), dict, "its hidden_size is 64, and this model's is 48"),
        ("eagle3", with_layers(vocab_size=400), dict, "its vocab_size is 400, and this model's is 320"),
        ("eagle3", with_layers(num_hidden_layers=2), dict, "has 2 layers"),
        ("eagle3", with_layers(model_type="gemma4_text"), dict, "layers of the model_type 'gemma4_text'"),
        ("eagle3", with_layers(hidden_act="relu"), dict, "hidden_act to 'relu'"),
        ("eagle3", with_layers(num_attention_heads="4"), dict, "num_attention_heads"),
        ("eagle3", with_settings(eagle_aux_hidden_state_layer_ids=[1, 2]), dict, r"fc.weight is \[48, 144\], not"),
        ("eagle3", with_settings(norm_output="yes"), dict, "sets norm_output to 'yes'"),
        ("eagle3", with_settings(speculators_model_type="peagle"), dict, "speculators_model_type is 'peagle'"),
        ("eagle3", dict, lambda weights: weights | {"d2t": weights["d2t"] + 200}, "d2t does not list distinct tokens"),
        ("eagle3", dict, lambda weights: weights | {"fc.weight": weights["fc.weight"] * np.nan}, "NaN or infinity"),
        ("dflash", with_settings(aux_hidden_state_layer_ids=[1, 3, 7]), dict, "this model has 6 layers"),
        ("dflash", with_settings(aux_hidden_state_layer_ids=None), dict, "names no layers"),
        ("dflash", with_settings(num_target_layers=36), dict, "its num_target_layers is 36, and this model's is 6"),
        ("dflash", with_settings(mask_token_id=None), dict, "lacks mask_token_id"),
        ("dflash", with_settings(mask_token_id=320), dict, "a token of this model"),
        ("dflash", with_settings(block_size=10**6), dict, "block_size of 1000000"),
        ("dflash", with_settings(dflash_config={"projector_type": "domino"}), dict, "projector_type to 'domino'"),
        ("dflash", with_settings(dflash_config={"conv_kernel_size": 2}), dict, "conv_kernel_size to 2"),
        ("dflash", dict, lambda weights: weights | {"sinks": np.ones(4, np.float32)}, "it has sinks"),
        ("dspark", with_settings(markov_head_type="lstm"), dict, "markov_head_type is 'lstm'"),
        ("dspark", with_settings(markov_head_type="gated"), dict, "it lacks markov_head.gate_proj"),
    ],
)
def test_drafter_that_does_not_fit_is_refused_by_what_does_not(imported, tmp_path, name, config, weights, cause):
    with pytest.raises(lx.Error, match=cause):
        in_torch(imported[name], rewritten(imported[name].head, tmp_path / "head", config, weights))


def test_drafter_is_no_main_model_and_cannot_be_added_to_a_bundle(imported, tmp_path):
    model = imported["eagle3"]
    assert "give it as --mtp" in command.refusal("convert", model.head, "-o", tmp_path / "m.litertlm")
    job = Job(tmp_path / "m.litertlm", model.head, [], Reports(io.StringIO()))
    with pytest.raises(lx.Error, match=r"cannot be added to a bundle\. Convert the checkpoint"):
        replace_head(lx.Bundle.open(tiny.STORED / "format_2.litertlm"), job)
