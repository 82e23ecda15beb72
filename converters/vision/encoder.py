"""Finds a checkpoint's vision encoder, writes its graphs, and compares them with transformers."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.files import ADAPTER_WEIGHTS, loading, read_json
from converters.checkpoint.model import check_close, empty_model, load_whole, read_config
from converters.checkpoint.weights import Weight, read_other_weights
from converters.vision.families import TOWER, Processor, VisionFamily, vision_family
from converters.vision.operators import Operators
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, Graph
from litert_executor.bundle import contract
from litert_executor.bundle.options import MAX_ROWS, ConvertOptions
from litert_executor.executor.image_encoder import ImageEncoder, encoder_inputs, probe_pixels, sketch
from litert_executor.graph.editing import empty_model as empty_graph
from litert_executor.graph.editing import needed_for
from litert_executor.graph.writer import write_tflite

_TOWER_NAME = re.compile(r"^(model\.)?((vision_tower\.)?vision_model|vision_tower)\.")
_FLOAT_TOLERANCE = 5e-3
_INT8_TOLERANCE = 0.6  # of the worst row. It finds a broken graph: the manual has what int8 costs.


class NoEncoderError(Exception):
    """Why a checkpoint that has a vision encoder becomes a text model."""


@dataclasses.dataclass(frozen=True)
class Encoder:
    family: VisionFamily
    weights: Mapping[str, Weight]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Encoder | None":
        """Returns None for a text model."""
        source = checkpoint.source
        config = None if source.gguf else read_config(source.folder)
        if config is None or not getattr(config, "vision_config", None):
            return None
        family = vision_family(config.model_type)
        if not family:
            raise NoEncoderError(f"we do not convert the vision encoder of {config.model_type}")
        processor = Processor({**family.defaults, **_processor_settings(source.folder)})
        for name, value in family.required.items():
            if processor.settings.get(name, value) != value:
                raise NoEncoderError(f"its image processor sets {name}, which is not supported")
        weights = {_own_name(name): weight for name, weight in read_other_weights(source.folder).items()}
        matrices = [weight.stored for name, weight in weights.items() if name.startswith(TOWER)]
        if not matrices or not all(matrix.dtype.is_floating_point and matrix.dtype.itemsize > 1 for matrix in matrices):
            raise NoEncoderError("the weights of its vision encoder are missing or quantized")
        if source.adapter and _changes_encoder(source.adapter):
            raise NoEncoderError("its LoRA changes the vision encoder, into which we merge none")
        return cls(family(checkpoint, config, processor), weights)

    def fitted(self, options: ConvertOptions) -> ConvertOptions:
        """The options, with a prefill that holds a tile whose rows see each other."""
        settings = self.family.settings()
        rows = settings.tile_rows
        if not settings.bidirectional or not options.prefill_lengths[-1] < rows <= min(options.graph_context, MAX_ROWS):
            return options
        return dataclasses.replace(options, prefill_lengths=(*options.prefill_lengths, rows))

    def litert_lm_metadata(self, serialized: bytes) -> bytes:
        """The bundle's metadata, with what LiteRT-LM needs for images, if it has the model type for that."""
        metadata = llm_metadata_pb2.LlmMetadata.FromString(serialized)
        if self._has_type(metadata):
            self.family.describe_to_litert_lm(getattr(metadata.llm_model_type, self.family.litert_lm_type))
        return bytes(metadata.SerializeToString())

    def litert_lm_caveats(self, serialized: bytes) -> Iterator[str]:
        settings = self.family.settings()
        if not self._has_type(llm_metadata_pb2.LlmMetadata.FromString(serialized)):
            yield "LiteRT-LM runs this bundle only as a text model."
        elif settings.tiling == "grid":
            yield "LiteRT-LM cuts no image into tiles, so there the model sees less detail."
        elif settings.bidirectional:
            yield "In LiteRT-LM an image's rows do not see each other, so answers about images differ there."
        elif self.family.checkpoint.spec.per_layer_size:
            yield "LiteRT-LM gives an image's end token other per-layer embeddings, so answers may differ there."

    def write(self, folder: Path, *, is_quantized: bool) -> tuple[dict[str, Path], dict[str, Any]]:
        """Returns the graphs by section, and the manifest's `images`."""
        family = self.family
        settings = family.settings()
        rows = max(settings.tile_rows, settings.row_range[1])  # LiteRT-LM reads them from the signatures' names
        graphs = {}

        def signature(name: str) -> Operators:
            return Operators(empty_graph(), name, self.weights, is_quantized=is_quantized)

        def save(section: str, ops: Operators) -> None:
            subgraph = ops.graph.subgraph
            # Qualcomm's compiler would make another output of each result that nothing reads.
            subgraph.operators, _ = needed_for(subgraph, subgraph.outputs)
            graphs[section] = folder / f"{section}.tflite"
            write_tflite(ops.graph.model, graphs[section])

        ops = signature(f"vision_{rows}")
        family.write_encoder(ops)
        save(contract.VISION_ENCODER, ops)
        shape = ops.builder.shape(ops.graph.ports("outputs")[contract.FEATURES])
        ops = signature(f"vision_adapter_{rows}")
        embeddings = family.adapt(ops, ops.input("soft_tokens", shape).reshape(*shape[1:]))
        ops.output("mm_embedding", embeddings.reshape(1, *embeddings.shape))
        save(contract.VISION_ADAPTER, ops)
        end = family.end_embedding()
        if end is not None:
            ops = signature("eoi")
            ops.output("eoi_embedding", ops.constant(end[None]))
            save(contract.END_OF_VISION, ops)

        expected = self._reference_embeddings()
        device = Device.create(create_environment(), "cpu", None)
        loaded = {section: Graph(device, path, IN_MEMORY) for section, path in graphs.items()}
        found = ImageEncoder(loaded).encode(probe_pixels(settings), settings)[: len(expected)]
        tolerance = _INT8_TOLERANCE if is_quantized else _FLOAT_TOLERANCE
        check_close(
            torch.tensor(found), expected, "The vision encoder's embeddings differ from transformers'", tolerance
        )
        return graphs, dataclasses.asdict(dataclasses.replace(settings, expected=sketch(expected.numpy()).tolist()))

    def _has_type(self, metadata: Any) -> bool:
        return bool(metadata.llm_model_type.WhichOneof("model_type") == self.family.litert_lm_type)

    def _reference_embeddings(self) -> torch.Tensor:
        family = self.family
        folder = family.checkpoint.source.folder
        model = empty_model(family.classes[family.config.model_type], family.config, folder)
        own = {name: self.weights.get(_own_name(name)) for name in model.state_dict()}
        load_whole(model, {name: weight for name, weight in own.items() if weight and "audio" not in name})
        settings = family.settings()
        inputs = family.reference_inputs(encoder_inputs(probe_pixels(settings), settings))
        with loading(f"The vision encoder in {folder}"), torch.no_grad():
            features = model.model.get_image_features(**inputs, return_dict=True).pooler_output[0]
        return torch.tensor(np.asarray(features))


def _own_name(name: str) -> str:
    return _TOWER_NAME.sub(f"{TOWER}.", name).removeprefix("model.")


def _processor_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 saves an image processor's settings within its processor's, and earlier releases beside them."""
    nested, own = (
        read_json(path) if path.is_file() else {}
        for path in (folder / "processor_config.json", folder / "preprocessor_config.json")
    )
    settings = nested.get("image_processor") or own
    if not settings:
        raise NoEncoderError("it has no preprocessor_config.json to say how images are resized")
    return {name: value for name, value in (nested | settings).items() if value is not None}


def _changes_encoder(adapter: Path) -> bool:
    with safetensors.safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return any(re.search("vision|connector|multi_modal_projector", name) for name in file.keys())  # noqa: SIM118
