"""What training needs of the main model once the text is written. The rest of the model can then be freed."""

import dataclasses

from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, LM_HEAD


@dataclasses.dataclass(frozen=True)
class Borrowed:
    embeddings: Tensor  # [vocabulary, D]
    lm_head: Tensor  # [vocabulary, D]
    frequencies: Tensor  # of the rope, [head_size]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Borrowed":
        model, spec = checkpoint.model, checkpoint.spec
        tables = {EMBEDDING: spec.embedding_factor, LM_HEAD: spec.logit_factor}
        embeddings, lm_head = (
            model.get_parameter(name).detach() if factor == 1 else model.get_parameter(name) * factor  # tied, if can be
            for name, factor in tables.items()
        )
        return cls(embeddings, lm_head, checkpoint.ropes[0].frequencies)
