import itertools

import pytest

import litert_executor as lx
from litert_executor.bundle.options import ConvertOptions
from tests.litert_lm_runtime import litert_lm_reply, npu_engine, speculation


@pytest.mark.parametrize("kind", ["grouped", "llama3"])
@pytest.mark.parametrize("speculating", [False, True])
def test_litert_lm_npu_executor_gives_our_greedy_text(converted, kind, speculating):
    """Only replies of whole characters are compared: the two runtimes print broken bytes differently."""
    model = converted[kind]
    settings = {"enable_benchmark": True, "speculative_decoding_config": speculation(speculating)}
    with lx.load(model.bundle) as llm, npu_engine(model.bundle, **settings) as engine:
        for padding in ("", "and a second chunk of the prompt "):
            results = (
                (text, llm.generate(text, max_tokens=5)) for text in (f"{padding}{n}" for n in itertools.count())
            )
            whole = ((text, r) for text, r in results if len(r.text) >= 5 and r.text.isascii() and "\0" not in r.text)
            for text, ours in itertools.islice(whole, 3):
                reply, prompt_tokens = litert_lm_reply(engine, text, 5)
                assert (reply.strip(), prompt_tokens) == (ours.text.strip(), len(ours.prompt_tokens))
                assert ours.tokens == model.answer(model.chat_tokens(text), 5)


@pytest.mark.parametrize(
    ("context", "longest", "head_size", "rows"),
    [(2048, 64, 128, 64), (2048, 64, 64, 128), (128, 64, 64, 32), (192, 64, 64, 96), (2048, 100, 64, 32)],
)
def test_prefill_for_litert_lm_divides_the_context_and_has_no_square_slices(context, longest, head_size, rows):
    assert ConvertOptions(context=context, prefill_lengths=(longest,)).shapes([head_size])[0].rows == rows


def test_long_context_has_no_more_signatures_and_keeps_the_prefill_short():
    short, long = (ConvertOptions(context=context).shapes([128]) for context in (2048, 32_768))
    assert len(short) == len(long) and short[0].rows == long[0].rows == 64


def test_defaults_leave_room_for_nineteen_cache_sizes():
    options = ConvertOptions(cache_sizes=range(100, 1900, 100))
    assert (len(options.cache_sizes), options.widths, options.prefill_lengths) == (19, (4, 16), (16, 64))
