"""The vision families. Each module here describes one, as `FAMILY`, and is found by itself."""

import abc
import dataclasses
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.vision.operators import Operators, Value
from litert_executor.images.settings import ImageSettings

TOWER = "vision_tower"  # how the names of an encoder's weights begin here, whatever a checkpoint calls it


@dataclasses.dataclass(frozen=True)
class Processor:
    """The settings of a checkpoint's image processor, over its class's defaults."""

    settings: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def normalized(self, pixels: Any) -> Any:
        """Normalizes a `Value` or an array whose last axis has pixels of three channels, each from 0 to 1."""
        if not self.settings.get("do_normalize", True):
            return pixels
        repeats = pixels.shape[-1] // 3
        mean, deviation = (np.resize(np.float32(self[name]), 3 * repeats) for name in ("image_mean", "image_std"))
        return (pixels - mean) / deviation

    def pixel_settings(self) -> dict[str, Any]:
        rescale = self.settings.get("rescale_factor", 1 / 255) if self.settings.get("do_rescale", True) else 1.0
        return {"resample": int(self["resample"]), "rescale": rescale}


class VisionFamily(abc.ABC):
    classes: ClassVar[Mapping[str, str]]  # for each model_type, the name of transformers' class for the whole model
    defaults: ClassVar[Mapping[str, Any]]  # of its image processor
    required: ClassVar[Mapping[str, Any]] = {}  # the settings of that of which we implement only one value
    litert_lm_type: ClassVar[str]  # the field of LlmModelType by which LiteRT-LM gives it images

    def __init__(self, checkpoint: Checkpoint, config: Any, processor: Processor) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.vision = config.vision_config
        self.processor = processor

    @abc.abstractmethod
    def settings(self) -> ImageSettings: ...

    @abc.abstractmethod
    def write_encoder(self, ops: Operators) -> None:
        """Writes a signature from `contract.IMAGES` to `contract.FEATURES`."""

    @abc.abstractmethod
    def adapt(self, ops: Operators, features: Value) -> Value:
        """The embeddings [rows, hidden size] of the encoder's features [patches, size]."""

    @abc.abstractmethod
    def reference_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        """The arguments of transformers' `get_image_features`, from what the host gives the encoder."""

    @abc.abstractmethod
    def describe_to_litert_lm(self, fields: Any) -> None:
        """Fills in the message of `litert_lm_type`."""

    def end_embedding(self) -> Tensor | None:
        """The row that LiteRT-LM puts after an image, if it asks a graph for one."""
        return None

    def token_text(self, token: int) -> str:
        return str(self.checkpoint.text.tokenizer.convert_ids_to_tokens(token))

    def embedding_of(self, token: int) -> Tensor:
        return self.checkpoint.embed("embeddings", torch.tensor([token]))[0]


def vision_family(model_type: str) -> type[VisionFamily] | None:
    families = [importlib.import_module(f"{__name__}.{found.name}").FAMILY for found in pkgutil.iter_modules(__path__)]
    return next((family for family in families if model_type in family.classes), None)
