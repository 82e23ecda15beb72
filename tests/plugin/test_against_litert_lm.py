"""Each script runs on LiteRT-LM and on the plugin, with the same float bundle, and must see the same."""

import dataclasses
import inspect

import litert_lm as exported
import pytest
from scipy.special import log_softmax

from litert_executor import plugin
from tests import surgery
from tests.litert_lm_runtime import npu_engine
from tests.tiny import CHATML

# LiteRT-LM never feeds the model what a template writes after the stop token, so this one writes nothing there.
TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>").replace("message['content']", "message['content'][0]['text']")
LETTERS = range(34, 42)  # A to H, which tokenize back to the same ids


def both(model, script):
    with npu_engine(model.bundle, enable_benchmark=True) as theirs, plugin.Engine(str(model.bundle)) as ours:
        return script(exported, theirs, TEMPLATE), script(plugin, ours, CHATML.replace("<|im_end|>\n", "<|im_end|>"))


def only(litert_lm, tokens):
    return litert_lm.SuppressTokensConfig([token for token in range(320) if token not in tokens])


@pytest.mark.parametrize("streams", [False, True])
def test_conversation_gives_the_same_text_over_several_turns(grouped, streams):
    def script(litert_lm, engine, template):
        # No letter may come twice, so each reply ends with a stop token.
        configs = {
            "suppress_tokens_config": only(litert_lm, [1, *LETTERS]),
            "repetition_penalty_config": litert_lm.RepetitionPenaltyConfig(presence_penalty=99),
        }
        seen, greedy = [], litert_lm.SamplerConfig(top_k=1)
        preface = [litert_lm.Message.system("s")]
        with engine.create_conversation(
            messages=preface, sampler_config=greedy, chat_template=template
        ) as conversation:
            for message in (
                litert_lm.Message.user("one"),
                litert_lm.Contents.of("two"),
                litert_lm.Contents.of("3"),
                litert_lm.Message.user("4"),
            ):
                seen.append(conversation.render_message_to_string(message))
                if streams:
                    seen.append("".join(map(str, conversation.send_message_async(message, **configs))))
                else:
                    seen.append(dict(conversation.send_message(message, **configs)))
                seen.append(conversation.token_count)
        return seen

    theirs, ours = both(grouped, script)
    assert ours == theirs
    assert len({str(reply) for reply in ours[1::3]}) > 2


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("repetition_penalty_config", exported.RepetitionPenaltyConfig(3.0, 1.0, 0.5)),
        ("repetition_penalty_config", exported.RepetitionPenaltyConfig(presence_penalty=50, window_size=3)),
        ("no_repeat_ngram_config", exported.NoRepeatNgramConfig(2)),
        ("no_repeat_ngram_config", exported.NoRepeatNgramConfig(3, window_size=8)),
    ],
)
def test_penalties_are_litert_lm(grouped, name, config):
    def script(litert_lm, engine, template):
        replies = []
        for configs in ({}, {name: config}):
            with engine.create_conversation(
                sampler_config=litert_lm.SamplerConfig(), max_output_tokens=30
            ) as conversation:
                replies.append(
                    str(conversation.send_message("ABC", suppress_tokens_config=only(litert_lm, LETTERS), **configs))
                )
        return replies

    theirs, ours = both(grouped, script)
    assert ours == theirs and ours[0] != ours[1]


@pytest.mark.parametrize("opening", ["ab", "2509"], ids=["cut short", "stop token"])
def test_session_gives_the_same_text(grouped, opening):
    def script(litert_lm, engine, template):
        with engine.create_session(sampler_config=litert_lm.SamplerConfig(top_k=1), max_output_tokens=4) as session:
            session.run_prefill([opening[:1], opening[1:]])
            first = session.run_decode()
            session.run_prefill(["x"])
            second = "".join(chunk.texts[0] for chunk in session.run_decode_async())
        facts = engine.bos_token_id, engine.eos_token_ids, engine.tokenize("a<|im_end|>"), engine.detokenize([70, 1])
        return first, second.replace("\ufffd", ""), facts

    theirs, ours = both(grouped, script)
    assert ours == theirs
    assert (len(grouped.answer(grouped.tokenizer(opening).input_ids, 4)) < 4) == (opening == "2509")


@pytest.mark.parametrize("applies", [True, False])
def test_session_applies_the_prefixes_and_suffixes_of_the_metadata(grouped, tmp_path, applies):
    def with_affixes(metadata):
        metadata.ClearField("jinja_prompt_template")
        affixes = metadata.prompt_templates
        affixes.user.prefix, affixes.user.suffix, affixes.model.prefix = "U:", ".", "A:"

    def script(litert_lm, engine, template):
        greedy, texts = litert_lm.SamplerConfig(top_k=1), []
        with engine.create_session(
            apply_prompt_template=applies, sampler_config=greedy, max_output_tokens=6
        ) as session:
            for turn in (["ab", "c"], ["x"]):
                for text in turn:
                    session.run_prefill([text])
                texts.append(session.run_decode().texts[0].replace("\ufffd", ""))
        return texts

    bundle = surgery.as_from_other_exporter(grouped.bundle, tmp_path, metadata=with_affixes)
    theirs, ours = both(dataclasses.replace(grouped, bundle=bundle), script)
    assert ours == theirs and all(ours)


def test_text_scores_are_transformers(grouped):
    """LiteRT-LM 0.20's NPU executor fails to score a text, so it cannot be the reference."""
    with plugin.Engine(grouped.bundle) as engine, engine.create_session() as session:
        session.run_prefill(["ab"])
        scored = session.run_text_scoring(["cde"], store_token_lengths=True)
    prompt, target = (grouped.tokenizer(text).input_ids for text in ("ab", "cde"))
    expected = [log_softmax(grouped.logits(prompt + target[:index]))[token] for index, token in enumerate(target)]
    assert (scored.texts, scored.token_lengths) == (["cde"], [len(target)])
    assert [*scored.scores, *scored.token_scores[0]] == pytest.approx([sum(expected), *expected], abs=1e-3)


@pytest.mark.parametrize(("ours", "theirs"), [(plugin.Engine, exported.Engine), (plugin.Session, exported.Session)])
def test_every_method_takes_the_arguments_of_litert_lm(ours, theirs):
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if not name.startswith("_"):
            own = inspect.signature(getattr(ours, name)).parameters
            passed_on = inspect.signature(exported.AbstractConversation).parameters if "settings" in own else {}
            assert inspect.signature(method).parameters.keys() <= {*own, *passed_on}, name
