"""LoRA adapters, against PEFT's own model."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import litert_executor as lx
from converters import eager
from tests import families, tiny

TOKENS = tiny.random_tokens(12)


def save_adapter(base, folder, vocabulary=None, kind=transformers.AutoModelForCausalLM, **options):
    """Saves an adapter with random weights, and returns its logits after `TOKENS`."""
    torch.manual_seed(0)
    model = kind.from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
        model.save_pretrained(folder)
        return model(input_ids=torch.tensor([TOKENS])).logits[0, -1].numpy()


def test_adapter_converts_to_the_merged_model_with_the_tokenizer_of_its_base(grouped, tmp_path, capsys):
    expected = save_adapter(grouped.checkpoint, tmp_path / "lora", target_modules="all-linear")
    assert np.abs(expected - grouped.logits(TOKENS)).max() > 1
    shapes = {"context": 64, "widths": [4], "prefill_lengths": [16]}
    path = lx.convert(tmp_path / "lora", str(tmp_path / "m.litertlm"), quantize="none", **shapes)
    assert path == tmp_path / "m.litertlm"
    with lx.load(path) as llm:
        np.testing.assert_allclose(llm.executor.prefill(TOKENS), expected, atol=1e-3)
        assert llm.generate("hi", max_tokens=1).prompt_tokens == grouped.chat_tokens("hi")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grouped", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True}),
        (
            "grouped",
            {
                "target_modules": ["k_proj", "up_proj"],
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {"1.mlp.up_proj": 20},
            },
        ),
        ("grouped", {"target_modules": ["lm_head"]}),  # which is tied
        ("llama3", {"target_modules": ["v_proj", "o_proj"], "use_dora": True, "bias": "all"}),
        ("llama3", {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]}),
        ("llama3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 328}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("qwen3_5", {"target_modules": "all-linear"}),
    ],
)
def test_each_kind_of_lora_gives_the_logits_of_peft(converted, tmp_path, name, options):
    expected = save_adapter(converted[name].checkpoint, tmp_path, **options)
    with eager.load(tmp_path, context=64) as llm:
        np.testing.assert_allclose(llm.executor.prefill(TOKENS), expected, atol=1e-3)


def test_lora_on_a_module_that_the_authors_code_names_otherwise_is_merged(converted, tmp_path):
    expected = save_adapter(converted["lfm3"].checkpoint, tmp_path, target_modules=["g_proj"])
    path = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("g_proj", "gate_proj"): tensor.clone() for name, tensor in load_file(path).items()}, path)
    with eager.load(tmp_path, context=64) as llm:
        np.testing.assert_allclose(llm.executor.prefill(TOKENS), expected, atol=1e-3)


def test_adapter_of_a_model_with_images_is_merged_into_its_text_part(tmp_path):
    base = families.save_checkpoint(tmp_path / "base", "gemma3", multimodal=True)
    expected = save_adapter(
        base, tmp_path / "lora", kind=transformers.Gemma3ForConditionalGeneration, target_modules=["q_proj"]
    )
    with eager.load(tmp_path / "lora", context=64) as llm:
        np.testing.assert_allclose(llm.executor.prefill(TOKENS), expected, atol=1e-3)


def test_tokenizer_of_the_adapter_comes_before_that_of_its_base(grouped, tmp_path):
    save_adapter(grouped.checkpoint, tmp_path, target_modules=["q_proj"])
    tiny.byte_level_tokenizer("A{{ messages[0].content }}").save_pretrained(tmp_path)
    with eager.load(tmp_path, context=64) as llm:
        assert llm.generate("b", max_tokens=1).prompt_tokens == grouped.tokenizer.encode("Ab")


def test_adapter_config_that_is_left_beside_merged_weights_is_ignored(grouped, tmp_path):
    folder = shutil.copytree(grouped.checkpoint, tmp_path / "merged")
    (folder / "adapter_config.json").write_text("{}")
    with eager.load(folder, context=64) as llm:
        np.testing.assert_allclose(llm.executor.prefill(TOKENS), grouped.logits(TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base's weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"lora_alpha": "16"}, "lora_alpha to '16'. Make it a number"),
        ({"use_rslora": "false"}, "use_rslora true or false"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base, which does not exist"),
        ({"base_model_name_or_path": "llama3"}, "does not fit its base at model.layers.0.self_attn.q_proj"),
    ],
)
def test_adapter_that_cannot_be_merged_is_refused_by_name(converted, tmp_path, monkeypatch, changes, cause):
    save_adapter(converted["grouped"].checkpoint, tmp_path, target_modules=["q_proj"])
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    monkeypatch.chdir(converted["llama3"].checkpoint.parent)
    with pytest.raises(lx.Error, match=cause):
        eager.load(tmp_path)
