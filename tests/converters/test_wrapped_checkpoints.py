"""Checkpoints whose text model is in, or was cut out of, a larger model."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import litert_executor as lx
from converters import eager
from converters.checkpoint.source import find_checkpoint
from tests import families
from tests.tiny import CONTEXT, Converted, opened, random_tokens


def test_text_model_may_keep_its_multimodal_prefix_and_its_mtp_layer(tmp_path):
    path = families.save_checkpoint(tmp_path, "qwen3_5") / "model.safetensors"
    weights = {
        name.replace(".language_model", ""): weight for name, weight in safetensors.torch.load_file(path).items()
    }
    prefixed = {name.replace("model.", "model.language_model."): weight.clone() for name, weight in weights.items()}
    path.unlink()
    safetensors.torch.save_file(prefixed | {"mtp.fc.weight": torch.ones(2, 2)}, path)
    checkpoint = opened(tmp_path)
    assert all(checkpoint.read(name).equal(weight) for name, weight in weights.items())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4", "kv_lora_rank": 8}}, "latent attention"),
        ({"model_type": "mistral3", "text_config": {"model_type": "llama", "sliding_window": 8}}, "sliding_window"),
        ({"model_type": "gemma4_unified_assistant"}, "give it as --mtp"),
    ],
)
def test_wrapper_is_refused_for_its_text_model(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(lx.Error, match=cause):
        find_checkpoint(str(tmp_path))


@torch.no_grad()
def test_unified_assistant_drafts_what_its_forward_does(tmp_path):
    main = Converted(families.save_checkpoint(tmp_path / "main", "gemma4_unified"), bundle=None)
    text_config = families.config_of("gemma4_unified", hidden_size=32, num_kv_shared_layers=2)
    config = transformers.Gemma4UnifiedAssistantConfig(text_config=text_config, backbone_hidden_size=48)
    assistant = transformers.Gemma4UnifiedAssistantForCausalLM(config).eval()
    for weight in assistant.parameters():
        weight += 0.2 * torch.randn_like(weight)
    assistant.save_pretrained(tmp_path / "assistant")

    *cached, last = random_tokens(20)
    state = main.model.model(torch.tensor([cached]), return_shared_kv_states=True, use_cache=False)
    embedding = main.model.get_input_embeddings()(torch.tensor([[last]]))
    expected = assistant(
        inputs_embeds=torch.cat([embedding, state.last_hidden_state[:, -1:]], dim=-1),
        position_ids=torch.tensor([[len(cached)]]),
        shared_kv_states=state.shared_kv_states,
    )
    with eager.load(main.checkpoint, context=CONTEXT, mtp=tmp_path / "assistant") as llm:
        llm.executor.prefill(cached)
        _, probabilities, activations, *_ = llm.executor.draft(last, None)
    np.testing.assert_allclose(probabilities, expected.logits[0, 0].softmax(-1), atol=1e-4)
    np.testing.assert_allclose(activations, expected.last_hidden_state[0, 0], atol=1e-3)
