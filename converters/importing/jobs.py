"""What an imported drafter's signatures compute, as functions from its weights and inputs to outputs.

Job      For              Does
extend   every drafter    turns the taps of committed rows into keys and values for the drafter's cache
step     a chained one    predicts the token after each of a few nodes
block    a block drafter  predicts a block of tokens after the root
markov   DSpark           gives the bias on a block's row after each of a few nodes
"""

import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from converters.importing.checkpoint import DraftCheckpoint
from converters.modeling import attention, weight_mapping
from converters.modeling.decoder import HEAD, ForwardPass, rope_for_layers, run_prologue
from converters.modeling.geometry import Geometry
from converters.modeling.layer import run_layer_from_mixer
from converters.modeling.weights import BIAS, Tensors, Weights
from converters.quantize import rescaling
from drafters.dflash import DFlash
from drafters.dspark import DSpark
from drafters.imported import ChainedDrafter
from litert_executor.bundle import contract

EXTEND = "extend"
STEP = "step"
BLOCK = "block"
MARKOV = "markov"


@dataclasses.dataclass(frozen=True)
class Jobs:
    checkpoint: DraftCheckpoint
    for_npu: bool = False
    tap_scale: float = 1.0  # the taps are this multiple of the main model's hidden states

    @property
    def names(self) -> list[str]:
        if isinstance(self.checkpoint.drafter, ChainedDrafter):
            return [EXTEND, STEP]
        return [EXTEND, BLOCK, MARKOV] if self.checkpoint.markov_table else [EXTEND, BLOCK]

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.checkpoint.spec, [self.checkpoint.rope])

    def weights(self) -> Iterator[tuple[str, Iterable[Tensor]]]:
        """Yields each weight that `run` takes, in chunks of rows. Only a layer's worth is in memory at a time."""
        checkpoint = self.checkpoint
        spec = checkpoint.spec
        yield HEAD, checkpoint.lm_head.chunks()
        for name in checkpoint.drafter.shapes(len(checkpoint.lm_head.stored)):
            module, _, kind = name.rpartition(".")
            tensor = checkpoint.weights[name].rows()
            is_norm = tensor.ndim == 1 and kind == "weight"
            yield _key(module) + BIAS * (kind == "bias"), [tensor + spec.norm_offset if is_norm else tensor]
        for index, layer in spec.attention_layers.items():
            tensors = weight_mapping.layer_weights(spec, [checkpoint.rope], index, checkpoint.read)
            del tensors["attention_norm"]  # the drafter applies that itself
            tensors |= attention.key_and_value_weights(layer, tensors)
            if self.for_npu:
                rescaling.detach_biases(layer, tensors)
            yield from ((_layer_prefix(index) + name, [tensor]) for name, tensor in tensors.items())

    def inputs(self, job: str, rows: int, slots: int) -> dict[str, Tensor]:
        """Zeros for each input of a job's signature."""
        drafter = self.checkpoint.drafter
        spec = self.checkpoint.spec
        size = spec.hidden_size
        if job == MARKOV:
            assert isinstance(drafter, DSpark)
            return {contract.ACTIVATIONS: torch.zeros(1, rows, 2 * drafter.markov_rank + size)}
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
            (contract.COS, contract.SIN), (1, rows, 1, len(self.checkpoint.rope.frequencies))
        )
        if job == EXTEND:
            shapes[contract.TAPS_INPUT] = (1, rows, len(drafter.taps) * size)
            if isinstance(drafter, ChainedDrafter):
                shapes |= {contract.EMBEDDINGS: (1, rows, size), contract.PREVIOUS_ACTIVATIONS: (1, 1, size)}
        else:
            shapes |= (
                {contract.EMBEDDINGS: (1, rows, size)} if job == BLOCK else {contract.ACTIVATIONS: (1, rows, 2 * size)}
            )
            for index, cache in enumerate(self.geometry.caches):
                shapes[contract.LOCAL_MASK if cache.is_local else contract.MASK] = (1, 1, rows, slots + rows)
                shapes |= {contract.cache_name(kind, index): cache.shape(kind, slots) for kind in "kv"}
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def run(self, job: str, tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
        network = _Network(self, tensors, inputs)
        return {EXTEND: self._extend, STEP: self._step, BLOCK: self._block, MARKOV: self._markov}[job](network, inputs)

    def _extend(self, network: "_Network", inputs: Tensors) -> dict[str, Tensor]:
        drafter = self.checkpoint.drafter
        features = drafter.features(network, inputs[contract.TAPS_INPUT])
        if not isinstance(drafter, ChainedDrafter):
            return network.keys_and_values(features)
        before = torch.cat([inputs[contract.PREVIOUS_ACTIVATIONS], features[:, :-1]], dim=1)
        _, attention_input = drafter.join(network, self._scaled(inputs[contract.EMBEDDINGS]), before)
        return network.keys_and_values(attention_input) | {contract.PROJECTED_ACTIVATIONS: features}

    def _step(self, network: "_Network", inputs: Tensors) -> dict[str, Tensor]:
        drafter = self.checkpoint.drafter
        assert isinstance(drafter, ChainedDrafter)
        embeddings, features = inputs[contract.ACTIVATIONS].chunk(2, dim=-1)
        hidden = network.layer(*drafter.join(network, self._scaled(embeddings), features))
        normed, features = drafter.finish(network, hidden)
        return network.slices | {
            contract.DRAFT_LOGITS: network.linear(HEAD, normed),
            contract.PROJECTED_ACTIVATIONS: features,
        }

    def _block(self, network: "_Network", inputs: Tensors) -> dict[str, Tensor]:
        drafter = self.checkpoint.drafter
        assert isinstance(drafter, DFlash)
        normed = drafter.run_block(network, self._scaled(inputs[contract.EMBEDDINGS]))
        return {contract.DRAFT_LOGITS: network.linear(HEAD, normed), contract.PROJECTED_ACTIVATIONS: normed}

    def _markov(self, network: "_Network", inputs: Tensors) -> dict[str, Tensor]:
        drafter = self.checkpoint.drafter
        assert isinstance(drafter, DSpark)
        bias, state = drafter.markov_bias(network, inputs[contract.ACTIVATIONS])
        return {contract.DRAFT_LOGITS: bias} | ({} if state is None else {contract.PROJECTED_ACTIVATIONS: state})

    def _scaled(self, embeddings: Tensor) -> Tensor:
        factor = self.checkpoint.embedding_factor
        return embeddings if factor == 1 else embeddings * factor


class _Network:
    """A `drafters.imported.Network` for one run of one job."""

    def __init__(self, jobs: Jobs, tensors: Tensors, inputs: Tensors) -> None:
        self._jobs = jobs
        self._spec = jobs.checkpoint.spec
        self._weights = Weights(tensors, self._spec.epsilon, jobs.for_npu)
        self._inputs = inputs
        self._forward: ForwardPass[Tensor] | None = None
        self._layers_run = 0
        self.slices: dict[str, Tensor] = {}  # the keys and values of the layers that have run, by their ports

    def linear(self, module: str, rows: Tensor) -> Tensor:
        return self._weights.linear(_key(module), rows)

    def norm(self, module: str, rows: Tensor) -> Tensor:
        return self._weights.norm(_key(module), rows)

    def project_taps(self, module: str, taps: Tensor) -> Tensor:
        projected = self._weights.row_scaled_linear(_key(module), taps)
        return projected if self._jobs.tap_scale == 1 else projected * (1 / self._jobs.tap_scale)

    def layer(self, residual: Tensor, attention_input: Tensor) -> Tensor:
        if self._forward is None:
            any_mask = next(self._inputs[name] for name in contract.MASKS if name in self._inputs)
            inputs = {contract.MASK: any_mask, **self._inputs}  # the prologue expects that one, even if no layer does
            prologue = run_prologue(self._spec, self._weights, inputs)
            self._forward = ForwardPass(self._spec, self._jobs.geometry, residual, inputs | prologue)
        layer = self._spec.layers[self._layers_run]
        weights = self._layer_weights(self._layers_run)
        self._layers_run += 1
        self.slices |= self._forward.advance(
            lambda inputs: run_layer_from_mixer(layer, weights, inputs | {"hidden": residual}, attention_input)
        )
        return self._forward.hidden

    def keys_and_values(self, rows: Tensor) -> dict[str, Tensor]:
        """The slices of every layer, if these rows are the input of its attention."""
        rope = rope_for_layers(self._inputs[contract.COS], self._inputs[contract.SIN])
        slices: dict[str, Tensor] = {}
        for index, layer in self._spec.attention_layers.items():
            keys, values = attention.keys_and_values(layer, self._layer_weights(index), rows, rope)
            slices |= {contract.slice_name("k", index): keys, contract.slice_name("v", index): values}
        return slices

    def _layer_weights(self, index: int) -> Weights:
        prefix = _layer_prefix(index)
        tensors = self._weights.tensors
        own = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
        return dataclasses.replace(self._weights, tensors=own)


def _key(module: str) -> str:
    """A weight's name in a lowered part, where it must be an identifier."""
    return module.replace(".", "_")


def _layer_prefix(index: int) -> str:
    return f"decoder_{index}_"
