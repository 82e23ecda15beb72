"""What an imported drafter is: a few decoder layers with a KV cache of their own, over taps on the main model.

Each kind is a subclass in a file of its own. Its attention and its MLPs are those of any main model, so the caller
provides them in a `Network`. In shapes, T is the rows, D the hidden size and n the number of taps.
"""

import abc
from collections.abc import Collection
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from drafters.config import DraftConfig

Shapes = dict[str, tuple[int, ...]]  # of weights, by their names in a checkpoint


class Target(NamedTuple):
    """The sizes of the main model."""

    layer_count: int
    hidden_size: int
    vocabulary_size: int


class Network(Protocol):
    """The operations on a drafter's weights. Modules go by their names in its checkpoint."""

    def linear(self, module: str, rows: Tensor) -> Tensor: ...

    def norm(self, module: str, rows: Tensor) -> Tensor: ...

    def project_taps(self, module: str, taps: Tensor) -> Tensor:
        """As `linear`, for taps that no norm has come before. Their sizes differ a thousandfold between tokens."""

    def layer(self, residual: Tensor, attention_input: Tensor) -> Tensor:
        """Runs the next decoder layer from after its first norm, and returns its hidden states."""


class Drafter(abc.ABC):
    """The settings and the computation of one kind of drafter. It holds no weights."""

    # In a checkpoint's names of weights, each key that begins one is replaced by its value, in turn.
    RENAMED: ClassVar[dict[str, str]] = {"model.": ""}
    NORM_OFFSET: ClassVar[float] = 0.0  # is added to each norm's weight
    HAS_GATED_ATTENTION: ClassVar[bool] = False

    taps: list[int]  # as in the manifest
    layer_count: int
    has_qk_norm: bool
    attention_input_size: int

    def __init__(self, config: DraftConfig, target: Target, names: Collection[str]) -> None:
        """`names` are those of the checkpoint's weights, once renamed."""
        self.config = config
        self.target = target

    @abc.abstractmethod
    def shapes(self, draft_vocabulary_size: int) -> Shapes:
        """The weights that it runs itself. That leaves out attention, the MLPs, the embeddings and the LM head."""

    @abc.abstractmethod
    def features(self, network: Network, taps: Tensor) -> Tensor:
        """Turns the taps, [1, T, n * D], into what its layers take of them, [1, T, D]."""


class ChainedDrafter(Drafter):
    """One layer that runs once for each draft. A step takes a token, and the features of the token before it."""

    layer_count = 1

    @abc.abstractmethod
    def join(self, network: Network, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the layer's residual stream, and the input of its attention."""

    @abc.abstractmethod
    def finish(self, network: Network, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the layer's output into the LM head's input, and the features for the next step."""


def norm_shapes(size: int, *modules: str) -> Shapes:
    return {f"{module}.weight": (size,) for module in modules}
