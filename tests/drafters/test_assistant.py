"""Gemma 4's own head against its `forward` in transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import litert_executor as lx
from converters import eager
from tests import command, families, surgery
from tests.families import WINDOW
from tests.litert_lm_runtime import litert_lm_sequel, npu_engine
from tests.tiny import CONTEXT, random_tokens

DEPTH = 4


def transformers_chain(model, assistant, tokens):
    """The logits and the activations at each depth, when all but the last of `tokens` are cached."""
    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(assistant).requires_grad_(False)
    cached = model.model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    token, activations, chain = torch.tensor([tokens[-1:]]), cached.last_hidden_state[:, -1:], []
    for _ in range(DEPTH):
        step = assistant(
            inputs_embeds=torch.cat([model.model.get_input_embeddings()(token), activations], dim=-1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=cached.shared_kv_states,
        )
        token, activations = step.logits.argmax(-1), step.last_hidden_state
        chain.append((step.logits[0, 0], activations[0, 0]))
    return chain


def assert_same_chain(executor, token, expected):
    guess = None
    for logits, projected in expected:
        guess = executor.draft(token, guess)
        token = int(guess.tokens[guess.probabilities.argmax()])
        assert token == logits.argmax()
        np.testing.assert_allclose(guess.probabilities, logits.softmax(-1), atol=1e-4)
        np.testing.assert_allclose(guess.hidden_state, projected, atol=1e-3)


@pytest.mark.parametrize("cached", [3, WINDOW, WINDOW + 1, WINDOW + 2, 48, 49, 100])
@pytest.mark.parametrize("name", ["gemma4", "gemma4 compiled"])
def test_drafts_equal_forward_at_every_depth_after_a_tree(converted, environment, name, cached):
    model, tokens = converted[name], random_tokens(cached + 1)
    with lx.NpuExecutor(environment, lx.Bundle.open(model.bundle), "npu" if " " in name else "cpu") as executor:
        executor.prefill(tokens[:-3])
        executor.verify(lx.DraftTree([tokens[-3], 9, tokens[-2], 9], [-1, 0, 0, 2]))
        executor.commit([0, 2])
        assert_same_chain(executor, tokens[-1], transformers_chain(model, model.head, tokens))


def test_drafts_equal_forward_beyond_the_plain_graphs(converted):
    model, tokens = converted["gemma4"], random_tokens(3 * CONTEXT)
    with lx.load(model.bundle, context=4 * CONTEXT) as llm:
        llm.executor.prefill(tokens[:-1])
        assert_same_chain(llm.executor, tokens[-1], transformers_chain(model, model.head, tokens))


def test_assistant_with_a_plain_lm_head_and_a_window_of_its_own(converted, tmp_path):
    model, tokens = converted["gemma4"], random_tokens(30)
    assistant = families.save_assistant(tmp_path, ordered=False, sliding_window=3)
    with eager.load(model.checkpoint, context=CONTEXT, mtp=assistant) as llm:
        llm.executor.prefill(tokens[:-1])
        assert_same_chain(llm.executor, tokens[-1], transformers_chain(model, assistant, tokens))


def test_signature_for_litert_lm_has_the_contracts_names(converted):
    bundle = lx.Bundle.open(converted["gemma4"].bundle)
    ports = Interpreter(model_content=bundle.read("tf_lite_mtp_drafter")).get_signature_list()["mtp_drafter"]
    places = {"input_pos", "mask_global", "mask_local"} | {
        f"pos_emb_{a}{b}" for a in ("", "local_") for b in ("cos", "sin")
    }
    assert set(ports["inputs"]) == {"activations", *places, *(f"kv_cache_{k}_{n}" for k in "kv" for n in (1, 2))}
    assert set(ports["outputs"]) == {"logits", "projected_activations"}


def test_litert_lm_drafts_what_forward_does(converted, tmp_path):
    """LiteRT-LM does not report its drafts. This verify picks the token after each row, so they become text."""
    model = converted["gemma4"]
    table = torch.nn.functional.normalize(model.model.get_input_embeddings().weight).numpy()

    def echo(graph):
        embeddings, outputs = graph.ports("inputs")["embeddings"], graph.ports("outputs")
        inputs = [embeddings, graph.constant(np.array([1, 2, 3, 3], np.int32))]
        rows = graph.run(surgery.OPERATOR.GATHER, inputs, graph.tensor([1, 4, 48]), schema.GatherOptionsT(axis=1))
        options, inputs = schema.FullyConnectedOptionsT(keepNumDims=True), [rows, graph.constant(table), -1]
        outputs["logits"] = graph.run(surgery.OPERATOR.FULLY_CONNECTED, inputs, graph.tensor([1, 4, 320]), options)
        graph.set_ports("outputs", outputs)

    bundle = surgery.changed(model.bundle, tmp_path, surgery.in_signatures("verify", echo, exactly=True))
    for text in ("AB", "XYZ", "Q"):  # short, since LiteRT-LM shows the head two slots fewer than transformers does
        with npu_engine(bundle, enable_speculative_decoding=True) as engine:  # a used one drafts its first token too
            prompt = model.tokenizer(text).input_ids
            first = model.greedy(prompt, 1)
            drafts = [int(logits.argmax()) for logits, _ in transformers_chain(model, model.head, prompt + first)]
            assert litert_lm_sequel(engine, text, 4) == model.text(first + drafts[:3])


@pytest.mark.parametrize(
    ("main", "changes", "cause"),
    [
        ("gemma4", {"vocab_size": 336}, "vocab_size is 336, and this model's is 320"),
        ("gemma4", {"global_head_dim": 16}, "full_attention head_dim is 16"),
        ("gemma4", {"num_key_value_heads": 1}, "num_key_value_heads is 1"),
        ("grouped", {}, "sliding_attention layer, and this model has none"),
    ],
)
def test_assistant_of_another_model_is_refused(converted, tmp_path, main, changes, cause):
    with pytest.raises(lx.Error, match=f"made for another model.*{cause}"):
        eager.load(converted[main].checkpoint, mtp=families.save_assistant(tmp_path, **changes))


def test_what_is_no_assistant_is_refused(converted, tmp_path):
    model, output = converted["gemma4"], tmp_path / "m.litertlm"
    assert "'gemma4_text'" in command.refusal("convert", model.checkpoint, "--mtp", model.checkpoint, "-o", output)
    broken = shutil.copytree(model.head, tmp_path / "assistant")
    (broken / "model.safetensors").unlink()
    assert "no model.safetensors" in command.refusal("convert", model.bundle, "--mtp", broken, "-o", output)
