"""DSpark (DeepSeek, 2026): DFlash, with a Markov head that biases each row's logits by the token drafted before it.

Its confidence head is not run. That rates a whole row, while a tree needs the probability of each token in it.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from drafters.config import DraftConfig
from drafters.dflash import DFlash
from drafters.imported import Network, Shapes, Target
from litert_executor.errors import Error

MARKOV_TABLE = "markov_head.markov_w1.weight"  # [vocabulary, rank], which the host looks tokens up in
_HEAD_TYPES = ("vanilla", "gated", "rnn")


class DSpark(DFlash):
    _PREDICTS_NEXT = True

    def __init__(self, config: DraftConfig, target: Target, names: Collection[str]) -> None:
        super().__init__(config, target, names)
        self.markov_rank = config.get("markov_rank", int)  # 0 if it has no Markov head
        self._head_type = config.get("markov_head_type", str, "vanilla")
        if self._head_type not in _HEAD_TYPES:
            raise Error(
                f"The DSpark drafter's markov_head_type is {self._head_type!r}, which is not supported. "
                f"Use one of {', '.join(_HEAD_TYPES)}."
            )

    def shapes(self, draft_vocabulary_size: int) -> Shapes:
        rank = self.markov_rank
        size = self.target.hidden_size
        markov: Shapes = {"markov_w2.weight": (draft_vocabulary_size, rank)}
        if self._head_type == "gated":
            markov |= {"gate_proj.weight": (rank, size + rank), "gate_proj.bias": (rank,)}
        if self._head_type == "rnn":
            markov |= {"joint_proj.weight": (3 * rank, 2 * rank + size), "joint_proj.bias": (3 * rank,)}
        own = {f"markov_head.{name}": shape for name, shape in markov.items() if rank}
        return super().shapes(draft_vocabulary_size) | own

    def markov_bias(self, network: Network, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the bias on a row's logits, and the next state if the head is recurrent.

        `inputs` is [1, T, 2 * rank + D]: the state, the embedding of the token before, and the row's hidden states.
        """
        rank = self.markov_rank
        state, embedding, hidden = inputs.split([rank, rank, self.target.hidden_size], dim=-1)
        next_state = None
        if self._head_type == "gated":
            gate = network.linear("markov_head.gate_proj", torch.cat([hidden, embedding], dim=-1)).sigmoid()
            embedding = gate * embedding
        if self._head_type == "rnn":
            gate, candidate, output = network.linear("markov_head.joint_proj", inputs).chunk(3, dim=-1)
            gate = gate.sigmoid()
            next_state = gate * state + (1 - gate) * candidate.tanh()
            embedding = output.tanh()
        return network.linear("markov_head.markov_w2", embedding), next_state
