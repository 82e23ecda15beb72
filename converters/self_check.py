"""Holds stamped signatures to transformers in every conversion, so that no bundle runs and is wrong."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from converters.main_graph import stamp_for
from converters.stamping import Telltales, stamp
from converters.tflite_writer import write_tflite
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.masks import fill_mask
from litert_executor.runtime.device import Device, create_environment
from litert_executor.runtime.graph import IN_MEMORY, Graph

_CACHED, _NEW = 9, 5  # tokens; fewer than the slots and rows, so that padding is tried too
_SHAPES = {"verify": Shape(Role.VERIFY, 6, 14), "chunk": Shape(Role.CHUNK, 7, 22)}
_TOLERANCE = 2e-3  # of the largest logit; float rounding comes to about 1e-5


def check_against_transformers(template: Any, telltales: Telltales, model: Any, scratch: Path) -> None:
    """`template` is the main model in float: quantization's error would hide a small fault."""
    tokens = torch.randint(model.config.vocab_size, (1, _CACHED + _NEW), generator=torch.Generator().manual_seed(0))
    reference = model(tokens, use_cache=True)
    embeddings = model.get_input_embeddings()(tokens[:, _CACHED:])
    cos, sin = model.model.rotary_emb(embeddings, torch.arange(_CACHED, _CACHED + _NEW)[None])
    values = {contract.EMBEDDINGS: embeddings, contract.COS: cos[:, :, None], contract.SIN: sin[:, :, None]}
    for index, layer in enumerate(reference.past_key_values.layers):
        values[contract.cache_name("k", index)] = layer.keys[:, :, :_CACHED]
        values[contract.cache_name("v", index)] = layer.values[:, :, :_CACHED].mT
    values[contract.LAST_TOKEN_POS] = torch.tensor([_NEW - 1])

    path = scratch / "check.tflite"
    write_tflite(stamp(template, telltales, [stamp_for(*item, model.config) for item in _SHAPES.items()]), path)
    graph = Graph(Device.create(create_environment(), "cpu", None), path, IN_MEMORY)
    for name, shape in _SHAPES.items():
        signature = graph.bind(name)
        for port, buffer in signature.inputs.items():
            if port == contract.MASK:
                fill_mask(buffer.array[0, 0], range(-1, _NEW - 1), _CACHED)
            else:
                buffer.array[tuple(slice(size) for size in values[port].shape)] = values[port].numpy()
            buffer.publish()
        signature.run()
        expected = reference.logits[0, -1 if shape.role is Role.CHUNK else _CACHED :].numpy()
        actual = signature.outputs[contract.LOGITS].fetch()[0, : len(expected)]
        error = np.abs(actual - expected).max()
        if not error <= _TOLERANCE * np.abs(expected).max():
            raise Error(
                f"The converted {name} graph's logits differ from transformers' by up to {error:.3g}, so no bundle was "
                "written. The checkpoint's config.json probably sets something that the converter does not implement."
            )
    path.unlink()
