"""What training needs of the main model once the text is written. The rest of the model can then be freed."""

import dataclasses

from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, LM_HEAD, Weight
from converters.modeling.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Borrowed:
    """The two tables stay in the checkpoint's files."""

    spec: ModelSpec
    embedding_table: Weight
    lm_head_table: Weight
    frequencies: Tensor  # of the rope, [head_size]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Borrowed":
        weights = checkpoint.weights
        return cls(checkpoint.spec, weights[EMBEDDING], weights[LM_HEAD], checkpoint.ropes[0].frequencies)

    def embeddings(self, tokens: Tensor) -> Tensor:
        rows = self.embedding_table.rows(tokens.flatten().cpu()).mul_(self.spec.embedding_factor)
        return rows.reshape(*tokens.shape, -1).to(tokens.device)

    def lm_head(self, tokens: Tensor) -> Tensor:
        return self.lm_head_table.rows(tokens.cpu()).mul_(self.spec.logit_factor).to(tokens.device)
