"""What a head's guesses on held-out text promise."""

import dataclasses
import itertools

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Score:
    ranks: Tensor  # [chains, depth]: how many tokens the head put before the true one

    @property
    def acceptance(self) -> list[float]:
        """By depth: how many chains that are right so far guess right again. It ends where no chain gets to."""
        reached = [len(self.ranks), *(self.ranks == 0).cumprod(dim=1).sum(dim=0).tolist()]
        return [right / chains for chains, right in itertools.pairwise(reached) if chains]

    @property
    def tokens_per_pass(self) -> float:
        """At width 4, in the one shape of tree that would do best. A drafter shapes each tree, and does better."""
        nodes: list[tuple[int, ...]] = [(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]  # by the ranks on the way
        hits = [int((self.ranks[:, : len(node)] == self.ranks.new_tensor(node)).all(dim=1).sum()) for node in nodes]
        return 1 + sum(sorted(hits)[-3:]) / max(len(self.ranks), 1)
