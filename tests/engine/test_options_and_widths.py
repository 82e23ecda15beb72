import numpy as np
import pytest

import litert_executor as lx
from litert_executor.executor.batch import Scored
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.widths import STEP, PassCosts, share_of, share_rows
from tests.tiny import random_tokens

COSTS = {1: 1.0, 4: 1.4, 16: 4.5}


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([5] * 129, {}, "129 tokens.*holds 128.*--context 256"),
        ("x" * 200, {}, "context holds 128"),
        ("x" * 10**6, {}, "characters"),
        ([5, 320], {}, "token id 320"),
        ([-1], {}, "token id -1"),
        ([2**70], {}, "out of range"),
        ([], {}, "empty"),
        ("", {"raw": True}, "empty"),
        (["hello"], {}, "whole numbers"),
        (b"hello", {}, "not bytes"),
        (np.array(3), {}, "not ndarray"),
        ("a", {"temperature": 10**400}, "temperature must be"),
        ("a", {"stop": b""}, "stop must be"),
        (None, {}, "not NoneType"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "Message 0 needs"),
        ([{"role": "user", "content": "a"}, 5], {}, "Message 1 needs"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "takes no images"),
        ([{"role": "user", "content": "a"}], {"raw": True}, "raw skips"),
        ("a", {"max_tokens": 0}, "max_tokens must be"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be"),
        ("a", {"max_tokens": True}, "max_tokens must be"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"temperature": float("inf")}, "temperature must be"),
        ("a", {"top_k": -1}, "top_k must be"),
        ("a", {"top_p": 1.1}, "top_p must be"),
        ("a", {"seed": -1}, "seed must be"),
        ("a", {"width": 0}, "width must be"),
        ("a", {"width": 5}, "widths 1, 4, 8, 16.*convert with 5"),
        ("a", {"stop": [""]}, "none of them empty"),
        ("a", {"stop": [1]}, "stop must be"),
        ("a", {"ignore_eos": "no"}, "True or False"),
        ("a", {"drafter": "eagle"}, "no drafter 'eagle'"),
        ("a", {"drafter": object()}, "object with `propose`"),
        ("a", {"lookahead_n": 3}, "lookahead_n is for the drafter 'lookahead'"),
        ("a", {"drafter": "lookahead", "lookahead_n": 1}, "lookahead_n must be"),
        ("a", {"drafter": "lookahead", "lookahead_g": 0}, "lookahead_g must be"),
        ("a", {"drafter": "lookahead", "lookahead_n": 5, "lookahead_w": 7, "lookahead_g": 7}, "--widths 4,8,16,56"),
        ("a", {"drafter": "lookahead", "lookahead_n": 5, "width": 4}, "8 rows, but width is 4.*use width 8"),
        ("a", {"min_p": 1.5}, "min_p must be"),
        ("a", {"repetition_penalty": 0}, "must be above 0"),
        ("a", {"presence_penalty": 2.5}, "from -2 to 2"),
        ("a", {"frequency_penalty": "1"}, "from -2 to 2"),
        ("a", {"logit_bias": [1]}, "map token ids"),
        ("a", {"logit_bias": {320: 1}}, "logit_bias holds token id 320"),
        ("a", {"logit_bias": {"x": 1}}, "token id in logit_bias"),
        ("a", {"logit_bias": {5: -101}}, "from -100 to 100"),
        ("a", {"logprobs": 21}, "from 0 to 20"),
        ("a", {"cancel": True}, "threading.Event"),
        ("a", {"json_schema": "{"}, "not valid JSON"),
        ("a", {"json_schema": [1]}, "must be a JSON object"),
        ("a", {"json_schema": {"type": "thing"}}, "json_schema cannot be used.*thing"),
        ("a", {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be used"),
        ("a", {"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ("a", {"json_schema": {"$ref": "#/nowhere"}}, "json_schema cannot be used"),
        ("a", {"json_schema": {"const": "x" * 2**20}}, "the limit is"),
        ("a", {"tools": [{"name": "f", "function": "x"}]}, "Tool 0 needs a name"),
        ("a", {"regex": "(a"}, "regex cannot be used"),
        ("a", {"regex": "\ud800"}, "regex is not valid Unicode"),
        ("a", {"regex": 5}, "must be a string"),
        ("a", {"regex": "a", "json_schema": {}}, "cannot both"),
        ("a", {"regex": "a", "stop": "b"}, "leave stop and ignore_eos out"),
        ("a", {"tools": {"name": "f"}}, "list of functions, or of definitions"),
        ("a", {"tools": [{"name": "f"}, {"name": "f"}]}, "Tool 1 needs a name"),
        ("a", {"tools": [{"name": "f"}]}, "does not show it any tools"),
        ([5], {"tools": [{"name": "f"}]}, "go through the chat template"),
        ("a", {"max_token": 5}, "Did you mean max_tokens"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_input_is_refused_before_the_stream_starts(llm, prompt, options, cause):
    with pytest.raises(lx.Error, match=cause):
        llm.stream(prompt, **options)


def test_closed_model_refuses_calls_and_open_streams(grouped):
    llm = lx.load(grouped.bundle)
    started, unstarted = llm.stream(random_tokens(5), ignore_eos=True), llm.stream("a")
    next(started)
    llm.close()
    llm.close()
    for call in (lambda: llm.generate("a"), lambda: next(started), lambda: next(unstarted)):
        with pytest.raises(lx.Error, match="closed"):
            call()


def test_stream_keeps_its_model_alive(grouped):
    stream = lx.load(grouped.bundle).stream([5], max_tokens=9, ignore_eos=True)
    assert list(stream)[-1].result.tokens == grouped.greedy([5], 9)


def test_sampling_options_without_a_temperature_are_warned_of_once(grouped, caplog):
    with lx.load(grouped.bundle) as llm:
        llm.stream("a", top_p=0.9, temperature=1)
        assert not caplog.records
        for _ in range(2):
            llm.stream("a", top_p=0.9)
    assert caplog.text.count("do nothing at temperature 0") == 1


def chain(chance, rows=16):
    return lx.DraftTree.chain([5] * rows, [chance**depth for depth in range(rows)])


@pytest.mark.parametrize(("chance", "free", "forced"), [(0.1, 1, 4), (0.5, 4, 4), (0.999, 16, 16)])
def test_width_gives_the_most_expected_tokens_for_its_cost(chance, free, forced):
    assert share_rows([chain(chance)], COSTS) == [free]
    assert share_rows([chain(chance)], COSTS, least_drafts=1) == [forced]


def test_tree_without_chances_is_verified_whole():
    assert [share_rows([lx.DraftTree.chain([5] * rows)], COSTS) for rows in (1, 2, 4, 5)] == [[1], [2], [4], [5]]


def test_likelier_drafts_win_the_rows_and_all_give_way_as_requests_arrive():
    costs = {rows: 5 + rows for rows in range(1, 17)}
    assert share_rows([chain(0.9), chain(0.1)], costs) == [8, 1]  # 0.9 ** 8 is below the 6.7 tokens in 14 of these
    drafts = [sum(share_rows([chain(0.5)] * count, costs)) / count - 1 for count in (1, 4, 8, 16)]
    assert drafts == [2, 1, 0, 0]
    assert share_rows([chain(0.9)], costs, other_rows=15) == [1]


def test_tree_is_quoted_its_share_of_a_pass():
    by_row = Prices({rows: 5.0 + rows for rows in range(1, 17)}, 0.5)
    assert share_of(by_row, trees=4, other_rows=8) == Prices({1: 17 / 4, 2: 21 / 4, 3: 21 * 20 / 16 / 4}, 0.5)
    assert share_of(by_row, trees=16, other_rows=0).passes == {1: 21 / 16}


def test_costs_ignore_a_slow_first_run_and_forget_a_busy_moment():
    costs = PassCosts([1, 4])
    for width, seconds in [(1, 9.0), (1, 1.0), (4, 50.0)]:
        costs.record(width, 256, seconds)
    assert costs.prices(256).passes[4] < 1.5
    costs.record(4, 256, 40.0)
    assert costs.prices(256).passes == {1: 1.0, 4: 40.0}
    for _ in range(1000):
        costs.record(1, 256, 1.0)
    assert costs.prices(256).passes[4] < 1.5
    for seconds in (2.0, 2.0, 90.0, 2.0):  # the machine has slowed down, and stalled once
        costs.record(1, 256, seconds)
    assert costs.prices(256).passes[1] == 2.0


def costs_by_row(seconds_by_rows):
    costs = PassCosts([1, 4, 8, 16], skips_padding=True)
    for rows, seconds in [*seconds_by_rows.items()] * 2:
        costs.record_pass(rows, 16, 0, seconds)
    return costs.prices(0).passes


def test_where_padding_is_free_untimed_rows_cost_what_the_timed_ones_near_them_did():
    expected = {1: 3.5, 2: 4.0, 3: 5.0} | {rows: rows + 2.0 for rows in range(4, 17)}
    assert costs_by_row({1: 3.5, 2: 4.0, 4: 6.0}) == pytest.approx(expected)


def test_untimed_plain_pass_looks_cheap_enough_to_be_tried():
    assert costs_by_row({4: 6.0})[1] == 1.5


def test_plain_decoding_is_timed_only_where_the_head_has_not_run_before_it():
    costs = PassCosts([1, 4])
    for size, seconds in [(STEP, 0.1), (1, 1.2)] * 3:
        costs.record(size, 0, seconds)
    assert costs.prices(0).is_plain_guessed
    for _ in range(2):
        costs.record(1, 0, 1.0)
    assert costs.prices(0).passes[1] == 1.0 and not costs.prices(0).is_plain_guessed


def test_busy_moment_never_makes_wide_passes_look_free():
    passes = costs_by_row({1: 1.0, 2: 9.0, 4: 2.5})
    assert passes[4] < passes[8] < passes[16]


def test_pass_has_two_rows_where_those_pay_best_and_padding_is_free(converted, monkeypatch, passes):
    """A second row is free here, and each further one costs as much as the first."""
    asked = set()

    def prices(self, cost_class):
        sizes = self._sizes
        asked.update(sizes)
        return Prices({size: max(size - 1, 1) for size in sizes}, 0.0)

    monkeypatch.setattr(PassCosts, "prices", prices)
    with lx.load(converted["int8"].bundle) as llm:
        plain = llm.generate("a b", drafter="none", max_tokens=30, ignore_eos=True)
        result = llm.generate("a b", drafter="mtp", max_tokens=30, ignore_eos=True)
        assert asked == set(range(1, llm.executor.widths[-1] + 1))
    assert result.tokens == plain.tokens and set(result.stats.passes_by_width) <= {1, 4}
    assert max(rows for ((_, rows, scored),) in passes if scored is Scored.ALL) == 2
