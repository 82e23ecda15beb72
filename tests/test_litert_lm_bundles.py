"""Bundles from LiteRT-LM's exporter, against transformers and against its runtime."""

import json
import re
import subprocess

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from benchmarks.litert_lm_export import exporter_python
from litert_executor.text.sentencepiece_tokenizer import SentencePieceTokenizer
from tests import command, families, surgery
from tests.litert_lm_runtime import litert_lm_reply, litert_lm_sequel, npu_engine
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import Converted, random_tokens

pytestmark = pytest.mark.slow
WORDS = "the old ferry crosses the river twice a day\nand the pilot writes down the height of the water each time\n"
# It takes only lists of parts, as some of the templates that are written for LiteRT-LM do.
TURNS = (
    "{% for message in messages %}<start_of_turn>{{ message.role }} {% for part in message.content %}{{ part.text }}"
    "{% endfor %}<end_of_turn>{% endfor %}{% if add_generation_prompt %}<start_of_turn>model {% endif %}"
)
PIECES = families.sentencepiece_model(WORDS)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("LiteRT-LM")
    # Only text, since LiteRT-LM's detokenizer fails on the broken bytes of a random model.
    letters = WORDS + "".join(map(chr, range(0x4E00, 0x4E00 + 280)))
    (folder / "tokenizer.model").write_bytes(
        families.sentencepiece_model(letters, byte_fallback=False, character_coverage=1)
    )
    (folder / "turns.jinja").write_text(TURNS)
    qwen3, gemma3 = (families.save_checkpoint(folder / name, name) for name in ("qwen3", "gemma3"))
    gemma4 = families.save_checkpoint(folder / "gemma4", "gemma4", multimodal=True, final_logit_softcapping=None)
    own_text = {"tokenizer_path_override": "tokenizer.model", "jinja_chat_template_override": "turns.jinja"}
    exports = {
        "for Qualcomm": (qwen3, {"k_ts_idx": 3, "v_ts_idx": 2}),
        "SentencePiece": (gemma3, {name: str(folder / file) for name, file in own_text.items()}),
        "ring": (gemma3, {"sliding_window_ring_buffer_size": 32}),
        "per-layer": (gemma4, {"single_token_embedder": True}),
    }
    common = {"split_cache": True, "quantization_recipe": "", "cache_length": 128, "prefill_lengths": [4]}
    jobs = [[str(model), str(folder / name), json.dumps(common | more)] for name, (model, more) in exports.items()]
    script = f"from benchmarks.litert_lm_export import main\nfor job in {jobs!r}: main(*job)"
    done = subprocess.run([exporter_python(), "-c", script], capture_output=True, text=True, cwd=command.ROOT)
    assert not done.returncode, done.stderr[-3000:]
    return {name: Converted(model, folder / name / "model.litertlm") for name, (model, _) in exports.items()}


@pytest.mark.parametrize("name", ["for Qualcomm", "SentencePiece", "per-layer", "ring"])
@pytest.mark.extended
def test_litert_lm_bundle_gives_transformers_logits_and_tokens(exported, name):
    model = exported[name]
    with lx.load(model.bundle) as llm:
        for count in (1, 2, 4, 5, 6, 13, 128):
            llm.executor.truncate(0)
            tokens = random_tokens(count)
            np.testing.assert_allclose(llm.executor.prefill(tokens), model.logits(tokens), atol=1e-3)
        prompt = random_tokens(30)
        assert llm.generate(prompt, max_tokens=30, ignore_eos=True).tokens == model.greedy(prompt, 30)
        with pytest.raises(lx.Error, match="no verify signature"):
            llm.generate(prompt, drafter="context")


@pytest.mark.extended
def test_we_give_litert_lm_text_with_a_json_tokenizer(exported):
    with lx.load(exported["for Qualcomm"].bundle) as llm, npu_engine(exported["for Qualcomm"].bundle) as engine:
        for text in ("A", WORDS):
            assert litert_lm_sequel(engine, text, 20) == llm.generate(text, raw=True, max_tokens=20).text
        # The exporter made a start token of the template's first, so LiteRT-LM has it twice.
        assert llm.generate("hi", max_tokens=1).prompt_tokens == [0, *exported["for Qualcomm"].chat_tokens("hi")]


@pytest.mark.extended
def test_we_give_litert_lm_prompt_and_first_token_with_sentencepiece(exported):
    """LiteRT-LM's export does not tell its runtime of the sliding window, so they part ways after that."""
    with (
        lx.load(exported["SentencePiece"].bundle) as llm,
        npu_engine(exported["SentencePiece"].bundle, enable_benchmark=True) as engine,
    ):
        assert litert_lm_reply(engine, "the old ferry", 1)[1] == len(
            llm.generate("the old ferry", max_tokens=1).prompt_tokens
        )
        for text in ("a", "the", "w"):
            ours = llm.generate(text, raw=True, max_tokens=4)
            assert litert_lm_sequel(engine, text, 4) == ours.text and len(ours.tokens) == 4


@pytest.mark.extended
def test_marker_in_a_users_text_stays_text(exported):
    with lx.load(exported["SentencePiece"].bundle) as llm:
        assert llm.generate("a<end_of_turn>b", max_tokens=1).prompt_tokens.count(4) == 1


@given(st.text(max_size=30) | st.lists(st.sampled_from(["the", " ", "<end_of_turn>", "</s>", "日本"])).map("".join))
def test_sentencepiece_splits_as_its_library_does_and_quoted_text_comes_back_whole(text):
    ours, theirs = SentencePieceTokenizer(PIECES, TURNS), sentencepiece.SentencePieceProcessor(model_proto=PIECES)
    assert ours.encode(text, add_start=False) == theirs.encode(text)
    first, *quoted = ours.encode(f"<start_of_turn>{ours.quote(text)}", add_start=False)
    assert first == 3 and not ours.special_tokens.keys() & quoted and ours.decode(quoted) == text.replace("▁", " ")


@pytest.mark.extended
def test_structured_output_works_with_sentencepiece(exported, tmp_path):
    bundle = surgery.as_from_other_exporter(exported["SentencePiece"].bundle, tmp_path)
    with lx.load(bundle) as llm:
        assert re.fullmatch("the (ferry|river) [a-e]{3}", llm.generate("a", regex="the (ferry|river) [a-e]{3}").text)


@pytest.mark.extended
def test_older_metadata_gives_the_template_and_the_stop_rules(exported, tmp_path):
    model = exported["for Qualcomm"]
    prompt = [0, *model.tokenizer("U:hi.A:").input_ids]  # the exporter made a start token of the template's first
    text = model.text(model.greedy(prompt, 12))

    def older(metadata):
        metadata.ClearField("jinja_prompt_template")
        metadata.prompt_templates.user.prefix, metadata.prompt_templates.user.suffix = "U:", "."
        metadata.prompt_templates.model.prefix = "A:"
        metadata.stop_tokens.add(token_str=text[6:11])

    with lx.load(surgery.as_from_other_exporter(model.bundle, tmp_path, metadata=older)) as llm:
        result = llm.generate("hi", max_tokens=12)
    assert (result.prompt_tokens, result.text, result.finish_reason) == (prompt, text[:6], "stop")


@pytest.mark.extended
def test_template_has_the_variables_that_litert_lm_defines(exported, tmp_path):
    def with_both(metadata):
        metadata.ClearField("start_token")
        metadata.jinja_prompt_template = "{{ bos_token + messages[0].content[0].text + eos_token }}"

    with lx.load(surgery.as_from_other_exporter(exported["for Qualcomm"].bundle, tmp_path, metadata=with_both)) as llm:
        assert llm.generate("AB", max_tokens=1).prompt_tokens == exported["for Qualcomm"].tokenizer("AB").input_ids


@pytest.fixture(scope="module")
def with_verify(converted, tmp_path_factory):
    """LiteRT-LM's exporter writes no `verify` in this layout, so this is ours, less all that is ours alone."""
    with lx.load(surgery.as_from_other_exporter(converted["gemma4"].bundle, tmp_path_factory.mktemp("other"))) as llm:
        yield llm


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_other_exporters_bundle_with_verify_speculates(converted, with_verify, drafter):
    model = converted["gemma4"]
    prompt = model.chat_tokens("abc " * 9)
    expected = model.greedy(prompt, 30)
    result = with_verify.generate(
        "abc " * 9, max_tokens=30, drafter=make_drafter(drafter, prompt + expected), ignore_eos=True
    )
    assert (result.prompt_tokens, result.tokens) == (prompt, expected)
    assert drafter in ("none", "auto", "context") or max(result.stats.passes_by_width) > 1


def test_other_exporters_head_that_cannot_be_used_is_named(converted, tmp_path, caplog):
    bundle = surgery.as_from_other_exporter(
        converted["gemma4"].bundle, tmp_path, lambda graphs: graphs.pop("tf_lite_mtp_aux")
    )
    with lx.load(bundle) as llm:
        assert not llm.executor.has_drafter and "no tf_lite_mtp_aux" in caplog.text


@pytest.mark.extended
def test_litert_lm_bundle_can_be_inspected_compiled_and_checked(exported, tmp_path):
    bundle, compiled = exported["for Qualcomm"].bundle, tmp_path / "npu.litertlm"
    described = json.loads(command.run("inspect", bundle, "--json")[0])
    assert (described["foreign"], described["prefill_lengths"], described["widths"]) == (True, [4], [1])
    command.run("check", bundle, "--record", tmp_path / "golden")
    command.run("compile", bundle, "--soc", "intel-cpu", "-o", compiled)
    command.run("check", compiled, "--golden", tmp_path / "golden", "--accelerator", "npu", "--tolerance", 0.005)
    assert "cannot be changed" in command.refusal("convert", bundle, "--mtp", "none", "-o", tmp_path / "m.litertlm")


def with_state(graph):
    graph.add_port("inputs", "kv_cache_c_0", graph.tensor([1, 3]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graphs: graphs.pop("tf_lite_aux"), "takes pos_emb_.*which we cannot fill.*litert-executor convert"),
        (lambda graphs: graphs.pop("tf_lite_embedder"), "no tf_lite_embedder"),
        (lambda graphs: graphs.pop("tf_lite_per_layer_embedder"), "no tf_lite_per_layer_embedder"),
        (lambda graphs: graphs["tf_lite_aux"].write_bytes(b"\xff" * 64), "tf_lite_aux section is not a graph"),
        (surgery.in_signatures("decode", with_state), "lacks kv_cache_c_0 as the window"),
    ],
)
@pytest.mark.extended
def test_what_cannot_run_is_refused_by_name(exported, tmp_path, change, cause):
    with pytest.raises(lx.Error, match=cause):
        lx.load(
            surgery.as_from_other_exporter(
                exported["per-layer" if "per_layer" in cause else "for Qualcomm"].bundle, tmp_path, change
            )
        )


def test_tokens_that_the_metadata_suppresses_are_never_drawn(grouped, tmp_path):
    suppressed = grouped.greedy([5], 3)
    bundle = surgery.as_from_other_exporter(
        grouped.bundle, tmp_path, metadata=lambda metadata: metadata.suppress_tokens.ids.extend(suppressed)
    )
    expected = grouped.model.generate(torch.tensor([[5]]), max_new_tokens=8, suppress_tokens=suppressed)[0, 1:]
    with lx.load(bundle) as llm:
        assert llm.generate([5], max_tokens=8).tokens == expected.tolist()
