"""A suffix automaton, which finds the longest earlier match of a growing text's end in amortised O(1) a token."""

from collections.abc import Iterable
from typing import NamedTuple

_START = 0  # the state of the empty string
_NO_STATE = -1


class Match(NamedTuple):
    """The longest suffix of some text that also occurs, with a token after it, in the automaton's text."""

    length: int
    next_token: int  # a recent one, if the suffix occurs with several
    is_unique: bool  # whether only that token has followed it
    state: int


NO_MATCH = Match(0, -1, False, _START)


class SuffixAutomaton:
    """The automaton of Blumer et al. (1985). A state stands for the substrings that end at the same positions."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.match = NO_MATCH  # of the automaton's own text
        # These four are indexed by state.
        self._transitions: list[dict[int, int]] = []
        self._suffix_links: list[int] = []  # the state of the longest suffix that ends at more positions
        self._lengths: list[int] = []  # of the state's longest substring
        self._ends: list[int] = []  # one position at which the state's substrings end
        self._last = self._add_state({}, link=_NO_STATE, length=0, end=0)  # the state of the whole text

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        size = len(self.tokens)
        state = self._last
        self._last = self._add_state({}, link=_START, length=size, end=size)
        while state != _NO_STATE and token not in self._transitions[state]:
            self._transitions[state][token] = self._last
            state = self._suffix_links[state]
        link = _START if state == _NO_STATE else self._state_after(state, token)
        self._suffix_links[self._last] = link
        self.match = self._match(link, self._lengths[link])
        self._ends[link] = size  # the most recent occurrence predicts best

    def match_after(self, match: Match, token: int) -> Match:
        """The match of a text after one more token. The automaton does not change."""
        state = match.state
        length = match.length
        while state != _START and token not in self._transitions[state]:
            state = self._suffix_links[state]
            length = self._lengths[state]
        if token not in self._transitions[state]:
            return NO_MATCH
        state = self._transitions[state][token]
        if state == self._last:  # nothing follows the whole text yet, so a periodic text goes round again
            return self.match
        return self._match(state, length + 1)

    def _match(self, state: int, length: int) -> Match:
        if state == _START:
            return NO_MATCH
        transitions = self._transitions[state]
        end = self._ends[state]
        next_token = self.tokens[end] if end < len(self.tokens) else next(reversed(transitions))
        return Match(length, next_token, len(transitions) == 1, state)

    def _state_after(self, state: int, token: int) -> int:
        """The state whose longest substring is that of `state` followed by `token`. It is cloned off if need be."""
        target = self._transitions[state][token]
        length = self._lengths[state] + 1
        if self._lengths[target] == length:
            return target
        clone = self._add_state(dict(self._transitions[target]), self._suffix_links[target], length, self._ends[target])
        self._suffix_links[target] = clone
        while state != _NO_STATE and self._transitions[state].get(token) == target:
            self._transitions[state][token] = clone
            state = self._suffix_links[state]
        return clone

    def _add_state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        self._transitions.append(transitions)
        self._suffix_links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._transitions) - 1
