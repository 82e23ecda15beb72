"""Several drafters in one tree. They are strong on different text, so together they gain more than either."""

import dataclasses
from collections.abc import Mapping, Sequence

from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree

_Path = tuple[int, ...]  # the tokens below the root


@dataclasses.dataclass
class _Row:
    chance: float
    sources: list[str]


class BlendDrafter(Drafter):
    """Its drafters must give chances. A row that several of them propose is likelier than any of them thinks."""

    def __init__(self, drafters: Mapping[str, Drafter]) -> None:
        self._drafters = drafters
        self._rows: dict[_Path, _Row] = {}

    def start(self, prompt: Sequence[int]) -> None:
        for drafter in self._drafters.values():
            drafter.start(prompt)

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        self._rows = {}
        for name, drafter in self._drafters.items():
            tree = drafter.propose(sequence, budget)
            assert tree.chances is not None
            for path, chance in zip(_paths(tree), tree.chances, strict=True):
                row = self._rows.setdefault(path, _Row(0.0, []))
                row.chance = min(row.chance + chance * (1 - row.chance), self._rows[path[:-1]].chance if path else 1.0)
                row.sources.append(name)

        # No row is likelier than its parent, so parents come first.
        paths = sorted(self._rows, key=lambda path: (-self._rows[path].chance, len(path)))[:budget]
        numbers = {path: number for number, path in enumerate(paths)}
        return DraftTree(
            [path[-1] if path else sequence[-1] for path in paths],
            [numbers[path[:-1]] if path else -1 for path in paths],
            [self._rows[path].chance for path in paths],
        )

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        for drafter in self._drafters.values():
            drafter.observe(tree, scores, path)

    def sources(self, tree: DraftTree) -> list[list[str]]:
        """Who proposed each row of the last tree, which may have been pruned since."""
        return [self._rows[path].sources for path in _paths(tree)]


def _paths(tree: DraftTree) -> list[_Path]:
    paths: list[_Path] = [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths
