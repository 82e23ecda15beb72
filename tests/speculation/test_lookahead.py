"""Lookahead's tree against the masks and positions of Fu et al. (2024), built cell by cell."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.backends.litert.backend import fill_mask
from litert_executor.speculation.proposers.lookahead import MAX_POOL_KEYS, Layout, LookaheadDrafter, NgramPool
from tests.executor.test_masks_and_chunks import sequence_rows
from tests.strategies import spelled
from tests.tiny import CONTEXT, random_tokens

SETTINGS = list(itertools.product(range(2, 7), (1, 2, 3, 5, 8), (1, 2, 4, 7)))


def sees(row, other):
    """Each is ("window", column, level) or ("guess", which, place)."""
    (kind, line, step), (other_kind, other_line, other_step) = row, other
    if other == ("window", 0, 0):
        return True
    if kind != other_kind:
        return False
    if kind == "window" and other_step == 0:
        return other_line <= line
    return other_line == line and other_step <= step


@pytest.mark.parametrize(("n", "w", "g"), SETTINGS)
def test_mask_and_positions_are_those_of_the_paper(n, w, g):
    text = [token for guess in range(g) for token in (0, *[guess + 1] * (n - 1))] + [0]
    drafter = LookaheadDrafter(Layout(n, w, g))
    drafter.start(text[:-1])
    tree = drafter.propose(text, (n - 1) * (w + g))

    rows = [("window", column, level) for level in range(n - 1) for column in range(w)]
    rows += [("guess", which, place) for which in range(g) for place in range(n - 1)]
    assert tree.depths == [line + step if kind == "window" else step + 1 for kind, line, step in rows]
    mask = np.empty((len(rows), 5 + len(rows)), np.float32)
    fill_mask(mask, [sequence_rows(tree, slots=range(3))], [np.arange(3)])
    assert (mask == 0).tolist() == [[True] * 3 + [False] * 2 + [sees(row, other) for other in rows] for row in rows]
    assert tree.tokens[(n - 1) * w :] == [guess for guess in range(g, 0, -1) for _ in range(n - 1)]


@pytest.mark.parametrize(("n", "w"), list(itertools.product((2, 3, 5), (2, 3, 4))))
def test_jacobi_steps_alone_find_the_ngrams_of_a_model_that_counts(n, w):
    drafter, text = LookaheadDrafter(Layout(n, w, 2), from_text=False), [3, 1, 4]
    drafter.start(text)
    for _ in range(30):
        tree = drafter.propose(text, 99)
        logits = np.eye(7, dtype=np.float32)[[(token + 1) % 7 for token in tree.tokens]]
        drafter.observe(tree, lx.Scores(logits, logits), [0])
        text.append((text[-1] + 1) % 7)
    tree = drafter.propose(text, 99)
    guesses = [spelled(tree, row) for row in range((n - 1) * w, len(tree))]  # the window could hold it by chance
    assert [(text[-1] + step) % 7 for step in range(n)] in guesses


def test_options_reach_the_drafter_and_its_guesses_are_accepted(llm):
    """Whatever the model, the bias makes its text one token over and over."""
    options = {"drafter": "lookahead", "logit_bias": {5: 100}, "max_tokens": 21, "lookahead_w": 1, "lookahead_g": 1}
    for n in (3, 5):
        assert llm.generate([5] * n + [6, 7, 8, 9], lookahead_n=n, **options).stats.decode_passes <= 20 // n + 4
    assert (
        llm.generate([5] * 5 + [6, 7, 8, 9], lookahead_n=5, lookahead_unseeded=True, **options).stats.decode_passes > 10
    )


@given(st.integers(2, 100), *[st.none() | st.integers(low, 9) for low in (2, 1, 1)])
def test_defaults_fit_the_rows_whenever_anything_does(rows, n, w, g):
    layout = Layout.fitting(rows, n, w, g)
    assert (layout.ngram, layout.window, layout.guesses) == (n or layout.ngram, w or layout.window, g or layout.guesses)
    assert min(layout.ngram - 1, layout.window, layout.guesses) >= 1
    smallest = ((n or 2) - 1) * ((w or 1) + (g or 1))
    assert layout.rows <= rows if smallest <= rows else layout.rows == smallest


def test_pool_is_bounded_and_keeps_the_newest():
    pool = NgramPool(per_token=2)
    for first, tail in itertools.product(range(2 * MAX_POOL_KEYS), (1, 2, 3, 2)):
        pool.add([first, tail])
    kept = [pool.after(first) for first in range(2 * MAX_POOL_KEYS)]
    assert kept == [()] * MAX_POOL_KEYS + [[(2,), (3,)]] * MAX_POOL_KEYS


@pytest.mark.parametrize("unseeded", [False, True])
@pytest.mark.parametrize(("n", "w", "g"), [(2, 1, 1), (2, 15, 1), (3, 4, 4), (4, 2, 3), (5, 3, 1), (9, 1, 1)])
def test_any_setting_gives_transformers_tokens_up_to_the_last_slot(grouped, llm, n, w, g, unseeded):
    prompt = random_tokens(CONTEXT - 30)
    options = {"lookahead_n": n, "lookahead_w": w, "lookahead_g": g, "lookahead_unseeded": unseeded}
    result = llm.generate(prompt, drafter="lookahead", ignore_eos=True, **options)
    assert (result.tokens, result.finish_reason) == (grouped.greedy(prompt, 31), "context")
    assert max(result.stats.acceptance_by_depth) in (w + n - 3, n - 1)


def test_prompt_seeds_the_pool_unless_that_is_turned_off():
    for from_text, guesses in ((True, [6, 7]), (False, [])):
        drafter = LookaheadDrafter(Layout(3, 1, 1), from_text=from_text)
        drafter.start([5, 6, 7, 8])
        assert drafter.propose([5, 6, 7, 8, 5], 4).tokens[2:] == guesses
