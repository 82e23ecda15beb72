"""Finds the longest earlier match of a growing text's end, in amortised constant time a token."""

from typing import NamedTuple


class Match(NamedTuple):
    """The longest end of some text that occurs, with a token after it, in the automaton's."""

    length: int
    follower: int  # that token; a recent one, if there are several
    is_sole: bool
    state: int


NO_MATCH = Match(0, -1, False, 0)


class SuffixAutomaton:
    """The automaton of Blumer et al. (1985). A state stands for the substrings that end at the same places."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.match = NO_MATCH  # of its own text
        self._edges: list[dict[int, int]] = []
        self._links: list[int] = []  # the state of the longest suffix that ends at more places
        self._lengths: list[int] = []
        self._ends: list[int] = []  # one of the places where the state's substrings end
        self._whole = self._add_state({}, link=-1, length=0, end=0)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        size = len(self.tokens)
        state = self._whole
        self._whole = self._add_state({}, link=0, length=size, end=size)
        while state != -1 and token not in self._edges[state]:
            self._edges[state][token] = self._whole
            state = self._links[state]
        match = 0 if state == -1 else self._state_after(state, token)
        self._links[self._whole] = match
        self.match = self._match(match, self._lengths[match])
        self._ends[match] = size  # recent text is the better guide

    def extended(self, match: Match, token: int) -> Match:
        """The match of a text after one more token, which is not appended here."""
        state, length = match.state, match.length
        while state and token not in self._edges[state]:
            state = self._links[state]
            length = self._lengths[state]
        if token not in self._edges[state]:
            return NO_MATCH
        state, length = self._edges[state][token], length + 1
        if state == self._whole:  # nothing follows it yet, so a text that repeats goes round again
            return self.match
        return self._match(state, length)

    def _match(self, state: int, length: int) -> Match:
        if not state:
            return NO_MATCH
        edges, end = self._edges[state], self._ends[state]
        return Match(
            length, self.tokens[end] if end < len(self.tokens) else next(reversed(edges)), len(edges) == 1, state
        )

    def _state_after(self, state: int, token: int) -> int:
        """The state whose longest substring is that of `state` followed by `token`, split off if need be."""
        target = self._edges[state][token]
        length = self._lengths[state] + 1
        if self._lengths[target] == length:
            return target
        split = self._add_state(dict(self._edges[target]), self._links[target], length, self._ends[target])
        self._links[target] = split
        while state != -1 and self._edges[state].get(token) == target:
            self._edges[state][token] = split
            state = self._links[state]
        return split

    def _add_state(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._edges) - 1
