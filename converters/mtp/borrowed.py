"""What training needs of the main model once the text is written. The rest of the model can then be freed."""

import dataclasses
from typing import Any

from torch import Tensor

from converters.geometry import rope_frequencies


@dataclasses.dataclass(frozen=True)
class Borrowed:
    embeddings: Tensor  # [vocabulary, D]
    lm_head: Tensor  # [vocabulary, D]
    frequencies: Tensor  # of the rope, [head_size]

    @classmethod
    def of(cls, model: Any) -> "Borrowed":
        table = model.get_input_embeddings()
        embeddings = table.weight * table.embed_scale if hasattr(table, "embed_scale") else table.weight
        return cls(embeddings.detach(), model.lm_head.weight.detach(), rope_frequencies(model.model)[0])
