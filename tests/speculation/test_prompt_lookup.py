import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litert_executor.speculation.proposers.context import PromptLookupDrafter
from litert_executor.speculation.suffix_automaton import SuffixAutomaton


def drafts(text, budget):
    drafter = PromptLookupDrafter()
    drafter.start(text[:-1])
    return drafter.propose(text, budget).tokens[1:]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_match_is_the_longest_that_a_brute_force_search_finds(text):
    automaton = SuffixAutomaton()
    for size, token in enumerate(text, start=1):
        automaton.append(token)
        matches = [
            (length, end)
            for end in range(1, size)
            for length in range(1, end + 1)
            if text[end - length : end] == text[size - length : size]
        ]
        assert automaton.match.length == max((length for length, _ in matches), default=0)
        assert not matches or automaton.match[:2] in [(length, text[end]) for length, end in matches]


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=size) for size in (30, 6)])
def test_match_of_drafts_that_are_not_in_the_text_is_that_of_a_brute_force_search(text, drafted):
    automaton = SuffixAutomaton()
    for token in text:
        automaton.append(token)
    match, whole = automaton.match, list(text)
    for token in drafted:
        match = automaton.match_after(match, token)
        whole.append(token)
        found = [
            (n, text[end]) for end in range(len(text)) for n in range(1, end + 1) if text[end - n : end] == whole[-n:]
        ]
        longest = max((n for n, _ in found), default=0)
        followers = {follower for n, follower in found if n == longest}
        assert (match.length, match.is_unique) == (longest, len(followers) == 1)
        assert not found or match.next_token in followers


def test_longer_match_wins_over_a_more_recent_one():
    assert drafts([1, 2, 3, 4, 5, 9, 3, 7, 2, 3], budget=3) == [4, 5]


def test_match_that_reaches_the_end_repeats_itself():
    assert drafts([1, 2, 1, 2], budget=6) == [1, 2, 1, 2, 1]


def test_text_without_a_match_gets_no_drafts():
    assert drafts([1, 2, 3], budget=4) == []


def test_chances_fall_on_text_where_matches_do_not_go_on():
    chance, drafter, text = random.Random(0), PromptLookupDrafter(), []
    for _ in range(400):
        text.append(chance.randrange(40))
        tree = drafter.propose(text, 4)
    assert tree.chances[1] < 0.15  # the truth is 1/40, and the prior at least 1/4


@pytest.mark.parametrize("alphabet", [1, 2, 1000])
def test_work_a_token_does_not_grow_with_the_text(alphabet):
    """Counts executed lines, not time."""

    def lines_for_500_tokens(after):
        chance, drafter, lines = random.Random(0), PromptLookupDrafter(), [0]
        text = [chance.randrange(alphabet) for _ in range(after)]
        drafter.start(text)

        def count(frame, event, argument):
            lines[0] += "speculation" in frame.f_code.co_filename
            return count

        sys.settrace(count)
        try:
            for _ in range(500):
                text.append(chance.randrange(alphabet))
                drafter.propose(text, 1)
        finally:
            sys.settrace(None)
        return lines[0]

    assert 0 < lines_for_500_tokens(after=50_000) < 1.5 * lines_for_500_tokens(after=500)
