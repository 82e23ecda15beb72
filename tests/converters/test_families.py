"""Each family against transformers, on prompts several times as long as the sliding window."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from converters import eager
from converters.checkpoint.source import find_checkpoint
from converters.modeling.weights import Weights
from converters.packing.litert_lm_template import template_for_litert_lm
from converters.training.corpus import read_text
from converters.training.reads import choose_reads, readable_layers
from tests import families, heads, surgery
from tests.entries import cached_entries
from tests.families import CONV, FULL, SLIDING, WINDOW
from tests.litert_lm_runtime import litert_lm_reply, npu_engine
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.strategies import spelled, trees
from tests.tiny import CONTEXT, Converted, opened, random_tokens

TEXTS = ("HI", "The old ferry crosses the river twice a day")
EXTENDED = [pytest.param(name, marks=pytest.mark.extended) for name in ("mistral", "gemma4_unified")]


@pytest.fixture(scope="module", params=[*families.FAMILIES, *EXTENDED])
def family(request, converted):
    return converted[request.param]


@pytest.fixture(scope="module")
def family_llm(family):
    with lx.load(family.bundle, threads=1) as model:
        yield model


@pytest.mark.parametrize("count", [1, WINDOW - 1, WINDOW, WINDOW + 1, 17, 48, 49, CONTEXT])
def test_prefill_gives_transformers_logits(family, family_llm, count):
    family_llm.executor.truncate(0)
    tokens = random_tokens(count)
    np.testing.assert_allclose(family_llm.executor.prefill(tokens), family.logits(tokens), atol=1e-3)


@settings(max_examples=15)
@given(tree=trees(), cached=st.integers(1, 60))
def test_every_row_of_any_tree_has_its_own_window(family, family_llm, tree, cached):
    executor = family_llm.executor
    prefix = random_tokens(cached)
    executor.truncate(0)
    executor.prefill(prefix)
    expected = [family.logits(prefix + spelled(tree, row)) for row in range(len(tree))]
    np.testing.assert_allclose(executor.verify(tree).logits, expected, atol=1e-3)


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_every_drafter_gives_transformers_tokens_after_the_window_has_wrapped(family, family_llm, drafter):
    prompt = random_tokens(2 * WINDOW) * 3
    expected = family.greedy(prompt, 40)
    chosen = make_drafter(drafter, prompt + expected)
    assert family_llm.generate(prompt, max_tokens=40, drafter=chosen, ignore_eos=True).tokens == expected


def test_saved_conversation_continues_from_its_cache(family, family_llm, tmp_path):
    chat = family_llm.conversation()
    chat.send(TEXTS[1], max_tokens=8)
    chat.save(tmp_path / "chat")
    family_llm.executor.truncate(0)
    result = family_llm.restore(tmp_path / "chat").send("More", max_tokens=8, ignore_eos=True)
    assert result.stats.reused_tokens > 4 * WINDOW and result.tokens == family.greedy(result.prompt_tokens, 8)


@pytest.mark.parametrize("speculating", [False, True])
def test_litert_lm_npu_executor_gives_our_greedy_text(family, family_llm, speculating):
    if speculating and family.checkpoint.name in families.HYBRIDS:  # it would keep the rejected rows in the state
        with pytest.raises(RuntimeError, match="Speculative decoding is not supported"):
            npu_engine(family.bundle, enable_speculative_decoding=True)
        return
    with npu_engine(family.bundle, enable_benchmark=True, enable_speculative_decoding=speculating) as engine:
        for text in TEXTS:
            ours = family_llm.generate(text, max_tokens=3 * WINDOW)
            reply, prompt_tokens = litert_lm_reply(engine, text, 3 * WINDOW)
            assert (reply.strip(), prompt_tokens) == (ours.text.strip(), len(ours.prompt_tokens))


@pytest.mark.parametrize(
    "source",
    [
        # As Gemma 4's, it calls a method that LiteRT-LM's Jinja engine lacks.
        "{% for m in messages %}{{ m.get('name', 'N') }}{{ m.get('reasoning') or '.get(\"' }}{{ m.content }};"
        "{% endfor %}",
        # As Qwen3's, it marks the last reply alone.
        "{% for m in messages %}{{ m.role[0] }}{% if loop.last and m.role == 'assistant' %}<think>{% endif %}"
        "{{ m.content.lstrip('\\n') }};{% endfor %}{% if add_generation_prompt %}a{% endif %}\n",
        # As Phi's, it ends the text unless a reply is to follow.
        "{% for m in messages %}{{ m.content }};{% endfor %}{{ 'a' if add_generation_prompt else eos_token }}",
    ],
)
def test_litert_lm_renders_two_turns_of_templates_like_the_published_ones(converted, tmp_path, source):
    model = converted["qwen3"]
    template = template_for_litert_lm(source, {"eos_token": "<|im_end|>"}, has_start_token=False)
    with npu_engine(surgery.changed(model.bundle, tmp_path, lambda graphs: None, template)) as engine:
        history = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
        with engine.create_conversation(messages=history, max_output_tokens=2) as chat:
            chat.send_message("C")
            added = chat.render_message_to_string({"role": "user", "content": "D"})
            chat.send_message("D")
    history.append({"role": "user", "content": "D"})
    expected = model.tokenizer.apply_chat_template(
        history, chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert added == expected.partition("B;")[2]


def test_template_that_only_the_processor_has_is_kept(tmp_path):
    folder = families.save_checkpoint(tmp_path, "gemma3", multimodal=True)
    source = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    assert opened(folder).text.chat_template == source


def test_default_gemma_4_bundle_gives_its_tokens_in_litert_lm(converted):
    """Both runtimes decode token by token here. Passes of other shapes would round differently."""
    bundle = converted["gemma4 int8"].bundle
    with lx.load(bundle) as llm, npu_engine(bundle, enable_benchmark=True) as engine:
        ours = llm.generate(TEXTS[0], max_tokens=WINDOW, drafter="none")
        assert litert_lm_reply(engine, TEXTS[0], WINDOW)[0] == ours.text


def test_teacher_records_what_transformers_computes_and_the_bundle_caches(family, family_llm, tmp_path):
    layers = readable_layers(opened(family.checkpoint))
    assert set(choose_reads(opened(family.checkpoint)).layers) == set(layers)
    corpus = heads.write_corpus(opened(family.checkpoint), tmp_path / "work", texts=2, length=40)
    recorded = read_text(corpus.training[0], heads.CPU)
    expected = family.model.model(recorded.tokens[None].long()).last_hidden_state[0]
    assert len(recorded.caches) == len(layers)
    assert np.corrcoef(recorded.activations.flatten(), expected.flatten())[0, 1] > 0.95
    family_llm.executor.truncate(0)
    family_llm.executor.prefill(recorded.tokens.tolist())
    keys = recorded.caches[0, 0].transpose(0, 1).numpy()
    cached = cached_entries(family_llm.executor)[2 * layers[0]]
    assert np.linalg.norm(keys - cached) < 0.15 * np.linalg.norm(cached)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
        ("gemma3", {"layer_types": [SLIDING, SLIDING], "tie_word_embeddings": True}),
        ("gemma3", {"layer_types": [FULL, FULL], "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3", {"multimodal": True}),
        ("gemma4", {"multimodal": True}),
        ("qwen3", {"rope_scaling": families.YARN, "max_position_embeddings": 128}),
        ("granite", {}),
        ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 1.0, "rope_scaling": None}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"multimodal": True}),
        ("ministral3", {"multimodal": True, "sliding_window": None}),
        ("gemma4_unified", {}),
        ("gemma4_unified", {"multimodal": True}),
        ("lfm2", {"layer_types": [FULL, CONV, FULL], "conv_bias": False, "block_auto_adjust_ff_dim": False}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "layer_types": [CONV, SLIDING, CONV]}),
        ("qwen3_5", {"multimodal": True, "linear_num_key_heads": 4, "attention_bias": True}),
        ("mistral", {"layer_types": [FULL, SLIDING]}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW}),
        ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("gemma4", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
    ],
)
def test_other_settings_give_transformers_tokens_with_a_head_of_ours(tmp_path, name, changes):
    model = Converted(families.save_checkpoint(tmp_path / name, name, **changes), None)
    prompt = random_tokens(30)
    head = heads.save_random_head(model.checkpoint, tmp_path / "head")
    with eager.load(model.checkpoint, context=64, prefill_lengths=[8], mtp=head) as llm:
        np.testing.assert_allclose(llm.executor.prefill(prompt), model.logits(prompt), atol=1e-3)
        assert llm.generate(prompt, max_tokens=20, drafter="mtp", ignore_eos=True).tokens == model.greedy(prompt, 20)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type to 'dynamic'"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "layer_types to 'mamba'"),
        ("granite4", {"num_local_experts": 64}, "num_local_experts to 64"),
        ("granite4", {"position_embedding_type": "nope"}, "position_embedding_type to 'nope'"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}}, "its own code"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ("qwen3", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("qwen3", {"hidden_act": "relu"}, "hidden_act to 'relu'"),
        ("qwen3", {"layer_types": ["linear_attention", FULL]}, "layer_types to 'linear_attention'"),
        ("qwen3", {"model_type": "qwen3_moe"}, "'qwen3_moe'.*qwen3, qwen3_5_text"),
        ("qwen3_5", {"layer_types": [CONV, FULL]}, "layer_types to 'conv'.*SmolLM2-135M"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {FULL: {"rope_type": "dynamic"}, SLIDING: {}}}, "rope_type to 'dynamic'"),
        ("gemma3", {"rope_parameters": {FULL: {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ("gemma3", {"rope_parameters": {FULL: {"rope_type": "longrope"}, SLIDING: {}}}, "rope_type to 'longrope'"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"text_config": {"enable_moe_block": True}}, "enable_moe_block"),
        ("gemma4", {"text_config": {"quantization_config": {"bits": 4}}}, "already quantized"),
        ("gemma4", {"model_type": "gemma4_assistant"}, "give it as --mtp"),
    ],
)
def test_option_that_is_not_implemented_is_refused_by_name(tmp_path, name, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(families.config_of(name).to_dict() | changes))
    with pytest.raises(lx.Error, match=cause):
        find_checkpoint(str(tmp_path), lambda: None)


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_every_drafter_gives_transformers_tokens_beyond_the_plain_graphs(family, drafter):
    prompt = random_tokens(3 * CONTEXT // 2) * 2
    expected = family.greedy(prompt, 30)
    chosen = make_drafter(drafter, prompt + expected)
    with lx.load(family.bundle, threads=1, context=4 * CONTEXT) as llm:
        assert llm.generate(prompt, max_tokens=30, drafter=chosen, ignore_eos=True).tokens == expected


def test_longrope_gives_transformers_logits_on_both_sides_of_its_switch_in_plain_graphs(converted):
    model = converted["phi3"]
    with eager.load(model.checkpoint, context=2 * CONTEXT) as llm:
        for tokens in map(random_tokens, (CONTEXT + 1, CONTEXT)):
            llm.executor.truncate(0)
            np.testing.assert_allclose(llm.executor.prefill(tokens), model.logits(tokens), atol=1e-3)


def test_phi_3_with_the_auto_map_of_its_published_checkpoints_runs_as_transformers_own_class(converted, tmp_path):
    folder = shutil.copytree(converted["phi3"].checkpoint, tmp_path / "phi3")
    code = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": code}))
    for name in ("configuration_phi3", "modeling_phi3"):
        (folder / f"{name}.py").write_text("raise SystemExit('it was run')")
    with eager.load(folder, context=CONTEXT) as llm:
        np.testing.assert_allclose(llm.executor.prefill([5, 6]), converted["phi3"].logits([5, 6]), atol=1e-3)


def test_lfm3_with_the_config_of_its_published_checkpoints_rotates_half_of_each_global_head(converted, tmp_path):
    folder = shutil.copytree(converted["lfm3"].checkpoint, tmp_path / "lfm3")
    config = json.loads((folder / "config.json").read_text())
    assert config["rope_parameters"][FULL]["rope_type"] == "proportional"
    config["rope_parameters"][FULL] |= {"rope_type": "default", "partial_rotary_factor": 0.5}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    tokens = random_tokens(30)
    with eager.load(folder, context=CONTEXT) as llm:
        np.testing.assert_allclose(llm.executor.prefill(tokens), converted["lfm3"].logits(tokens), atol=1e-3)


def test_norm_for_npu_survives_outliers_that_overflow_the_plain_one():
    original = torch.nn.RMSNorm(64, 1e-5).requires_grad_(False)
    hidden = torch.randn(2, 64)
    hidden[0, 5] = 30_000
    plain, scaled = (Weights({}, 1e-5, for_npu).norm(None, hidden.half()) for for_npu in (False, True))
    np.testing.assert_allclose(scaled, original(hidden), atol=1e-2)
    assert not np.allclose(plain, original(hidden), atol=1)
