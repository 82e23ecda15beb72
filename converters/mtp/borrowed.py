"""What training needs of the main model once the text is written. The rest of the model can then be freed."""

import dataclasses
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Borrowed:
    embeddings: Tensor  # [vocabulary, D]
    lm_head: Tensor  # [vocabulary, D]
    frequencies: Tensor  # of the rope, [head_size]

    @classmethod
    def of(cls, model: Any) -> "Borrowed":
        rope = model.model.rotary_emb.inv_freq.repeat(2)
        return cls(model.get_input_embeddings().weight.detach(), model.lm_head.weight.detach(), rope)
