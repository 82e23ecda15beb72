"""Holds stamped signatures to transformers in every conversion, so that no bundle runs and is wrong."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from converters.geometry import Geometry
from converters.main_graph import stamp_for
from converters.quantization import read_template
from converters.stage_graphs import Rope
from converters.stamping import Telltales, stamp
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.masks import fill_mask, narrow_mask
from litert_executor.runtime.device import Device, create_environment
from litert_executor.runtime.graph import IN_MEMORY, Graph
from litert_executor.runtime.tflite_writer import write_tflite

_CACHED, _NEW = 9, 5  # tokens; fewer than the slots and rows, so that padding is tried too
_SHAPES = {"verify": Shape(Role.VERIFY, 6, 14), "chunk": Shape(Role.CHUNK, 7, 22)}
_TOLERANCE = 2e-3  # of the largest logit; float rounding comes to about 1e-5


@dataclasses.dataclass(frozen=True)
class Reference:
    """One pass as transformers runs it. With this in hand, the model can be freed before the graph is loaded."""

    geometry: Geometry
    inputs: dict[str, NDArray[Any]]
    logits: NDArray[np.float32]

    @classmethod
    def of(cls, model: Any) -> "Reference":
        geometry, generator = Geometry.of(model), torch.Generator().manual_seed(0)
        tokens = torch.randint(geometry.vocabulary, (1, _CACHED + _NEW), generator=generator)
        # Made without the config, this cache keeps what has left a sliding window.
        logits = model(tokens, past_key_values=(cache := transformers.DynamicCache()), use_cache=True).logits
        inputs = Rope(model.model)(**{contract.INPUT_POS: torch.arange(_CACHED, _CACHED + _NEW)})
        inputs[contract.EMBEDDINGS] = model.get_input_embeddings()(tokens[:, _CACHED:])
        if geometry.per_layer:
            inputs[contract.PER_LAYER_EMBEDDINGS] = model.model.get_per_layer_inputs(tokens[:, _CACHED:], None)
        for index, layer in enumerate(cache.layers):
            inputs[contract.cache_name("k", index)] = layer.keys[:, :, :_CACHED]
            inputs[contract.cache_name("v", index)] = layer.values[:, :, :_CACHED].mT
        inputs[contract.LAST_TOKEN_POS] = torch.tensor([_NEW - 1])
        return cls(geometry, {name: tensor.numpy() for name, tensor in inputs.items()}, logits[0, _CACHED:].numpy())

    def check(self, template: Path, telltales: Telltales) -> None:
        """`template` is the main model in float: quantization's error would hide a small fault."""
        path = template.with_name("check.tflite")
        stamps = [stamp_for(*item, self.geometry) for item in _SHAPES.items()]
        write_tflite(stamp(read_template(template), telltales, stamps), path)
        graph = Graph(Device.create(create_environment(), "cpu", None), path, IN_MEMORY)
        for name, shape in _SHAPES.items():
            signature = graph.bind(name)
            for port, buffer in signature.inputs.items():
                with buffer.editing() as array:
                    self._fill(port, array)
            signature.run()
            expected = self.logits[-1:] if shape.role is Role.CHUNK else self.logits
            error = np.abs(signature.outputs[contract.LOGITS].fetch()[0, : len(expected)] - expected).max()
            if not error <= _TOLERANCE * np.abs(expected).max():
                raise Error(
                    f"The converted {name} graph's logits differ from transformers' by up to {error:.3g}, so no "
                    "bundle was written. The checkpoint's config.json probably sets something that the converter "
                    "does not implement."
                )
        path.unlink()

    def _fill(self, port: str, array: NDArray[Any]) -> None:
        if port not in contract.MASKS:
            array[tuple(slice(size) for size in self.inputs[port].shape)] = self.inputs[port]
            return
        fill_mask(array[0, 0], range(-1, _NEW - 1), _CACHED)
        if port == contract.LOCAL_MASK and self.geometry.window:
            narrow_mask(array[0, 0], range(_CACHED, _CACHED + _NEW), self.geometry.window - 1)
