"""The main model during training: as the teacher that generates the data, and as the tables that the head shares."""

import ctypes
import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, LM_HEAD
from converters.modeling.decoder import capped
from converters.reports import Reports
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.kernel import kernel_library
from litert_executor.errors import Error
from litert_executor.text.tokenizer import JsonTokenizer

CALIBRATION_TOKENS = 256
_ATTENTION_NAME = "litert_executor_teacher"  # in transformers' registry
_COMPARED_TOKENS = 64  # at the end of the calibration text
_MAX_KL_DIVERGENCE = 0.15  # of int8 from float. Most models have about 0.02.

# These four are as in distillation_matmul.c.
_PANEL = 16  # output channels that are packed together
_BLOCK = 128  # inputs that share a scale
_BLOCK_BYTES = 136  # of a quantized block
_ZERO_POINT = 64  # of the weights
_MAX_WEIGHT_NORM = 124  # of the 64 weights in one 16-bit sum. Rounding adds up to 4.
_MAX_WEIGHT = 63  # with one more bit, AVX2's sums of two products overflow
_PANELS_AT_ONCE = 64  # while packing, to bound the temporary memory
_SPIN_MICROSECONDS = 5  # short, because torch's threads need the same cores between matmuls


class MainModel:
    """All that training needs of the main model but its layers, which can be freed once the data is generated."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = checkpoint.spec
        self.caches = checkpoint.geometry.caches
        self.fingerprint = checkpoint.fingerprint
        self.tokenizer = JsonTokenizer(checkpoint.text.tokenizer_json())
        self.rope_frequencies = checkpoint.ropes[0].frequencies  # [head_size]
        self.weight_count = sum(weight.stored.numel() for weight in set(checkpoint.weights.values()))
        self._embedding = checkpoint.weights[EMBEDDING]  # both tables stay in the checkpoint's files
        self._lm_head = checkpoint.weights[LM_HEAD]

    def embeddings(self, tokens: Tensor) -> Tensor:
        rows = self._embedding.rows(tokens.flatten().cpu()).mul_(self.spec.embedding_factor)
        return rows.reshape(*tokens.shape, -1).to(tokens.device)

    def lm_head_rows(self, tokens: Tensor) -> Tensor:
        return self._lm_head.rows(tokens.cpu()).mul_(self.spec.logit_factor).to(tokens.device)

    def load_head(self, file: HeadFile) -> Head:
        """A head that is ready to train for this model."""
        head = Head.from_file(file).requires_grad_()
        head.borrow_rows(self.lm_head_rows(head.tokens))
        return head

    def head_file(self, head: Head, name: str) -> HeadFile:
        """The head's file, which records this model's identity under `name`."""
        file = head.to_file(name, self.fingerprint)
        return dataclasses.replace(file, spelling=file.spelling_in(self.tokenizer))


class Teacher:
    """Runs a static batch of texts through the model in transformers. All texts advance by the same number of tokens.

    It modifies the checkpoint's model. On a CPU, the linear layers become int8 if they can. Otherwise their weights
    stay in the checkpoint's files.

    It does not use the engine, whose batches have at most a bundle's widest pass. On a large model, which spends most
    of its training here, wider batches are faster, and they need no conversion first.
    """

    def __init__(
        self, checkpoint: Checkpoint, calibration: Sequence[int], device: torch.device, reports: Reports | None = None
    ) -> None:
        """`calibration` is the tokens of some ordinary text."""
        if device.type == "cpu":
            failure = quantize_linears(checkpoint, calibration)
            if failure and reports:
                reports.send(warning=f"The teacher model runs in float, which is several times slower: {failure}.")
        transformers.AttentionInterface.register(_ATTENTION_NAME, _attend)
        checkpoint.model.set_attn_implementation(_ATTENTION_NAME)
        self._model = checkpoint.model.to(device)
        self._device = device
        self._spec = checkpoint.spec
        self._rope = checkpoint.ropes[0]
        self._state_shapes = checkpoint.geometry.states
        self.start_batch(0, 0)

    def bytes_per_text(self, length: int) -> int:
        channels = sum(layer.kv_heads * layer.head_size for layer in self._spec.attention_layers.values())
        return 4 * (2 * channels * length + sum(map(math.prod, self._state_shapes)))

    def start_batch(self, texts: int, slots: int) -> None:
        """Allocates an empty KV cache. A layer that shares another's cache gets a copy of its own here."""
        self._length = 0
        self.in_shared_prefix = True  # whether all texts have had the same tokens so far
        self._caches: dict[int, Tensor] = {}  # by layer; this frees the last batch's first
        for index, layer in self._spec.attention_layers.items():
            self._caches[index] = torch.empty(2, texts, layer.kv_heads, slots, layer.head_size, device=self._device)
        self._states = _States(config=self._model.config) if self._state_shapes else None

    @torch.inference_mode()
    def forward(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Appends T tokens to each text, and returns their hidden states, [texts, T, hidden_size].

        A shared prefix is computed once for all texts, and gives [1, T, hidden_size].
        """
        start = self._length
        if self.in_shared_prefix and len(set(map(tuple, tokens))) > 1:
            self.in_shared_prefix = False
            if self._states is not None and start:
                self._states.reorder_cache(torch.zeros(len(tokens), dtype=torch.long))  # a copy for each text
        self._length += len(tokens[0])
        return self._model.model(
            torch.tensor(tokens[:1] if self.in_shared_prefix else tokens, device=self._device),
            position_ids=torch.arange(start, self._length, device=self._device)[None],
            use_cache=False,
            cache=self._states,
            caches={layer: cache[..., : self._length, :] for layer, cache in self._caches.items()},
        ).last_hidden_state

    @torch.inference_mode()
    def logits(self, hidden_states: Tensor) -> Tensor:
        return capped(self._spec, self._model.lm_head(hidden_states).mul_(self._spec.logit_factor))

    def cache_parts(self, reads: Reads) -> Tensor:
        """The keys and values that a head reads, as a bundle caches them: [texts, parts, 2, kv_heads, L, head_size]."""
        caches = list(self._caches.values())
        parts = [caches[layer][:, :, heads, : self._length].cpu() for layer, heads in reads.places()]
        keys, values = torch.stack(parts, dim=2)
        return torch.stack([self._rope.as_cached(keys).half(), values.half()], dim=2)


class _States(transformers.DynamicCache):  # type: ignore[misc]
    """transformers' cache of a hybrid's windows and recurrences. It leaves keys and values to `_attend`."""

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    caches: Mapping[int, Tensor],
    scaling: float,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers, which stores into and reads the teacher's KV cache.

    transformers' own caches are either copied on every step, or read to their full length.
    """
    texts, heads, rows, head_size = query.shape
    kv_heads = key.shape[1]
    keys, values = caches[module.layer_idx]  # [texts, kv_heads, slots, head_size], ending with the new rows' slots
    keys[:, :, -rows:] = key  # a shared prefix is broadcast to every text
    values[:, :, -rows:] = value
    window = sliding_window or keys.shape[2]
    slots = min(window + rows - 1, keys.shape[2])
    is_visible = None
    if rows > 1:
        causal = torch.ones(rows, slots, dtype=torch.bool, device=query.device).tril(slots - rows)
        is_visible = causal.triu(slots - rows - window + 1).repeat(heads // kv_heads, 1)
    grouped = query.reshape(texts, kv_heads, -1, head_size)
    output = nn.functional.scaled_dot_product_attention(
        grouped, keys[:texts, :, -slots:], values[:texts, :, -slots:], is_visible, scale=scaling
    )
    return output.reshape(texts, heads, rows, head_size).transpose(1, 2), None


@torch.no_grad()
def quantize_linears(checkpoint: Checkpoint, calibration: Sequence[int]) -> str | None:
    """Replaces the model's linear layers with int8 ones. If it cannot, it leaves them and returns the reason."""
    obstacle = kernel.obstacle() if torch.cpu.get_capabilities().get("avx2") else "this processor has no AVX2"
    if obstacle:
        return obstacle
    model = checkpoint.model
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    input_sizes: dict[nn.Module, Tensor] = {}  # [inputs]: each channel's RMS, relative to its row's largest value

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0][0].abs()
        input_sizes[module] = (rows / rows.amax(-1, keepdim=True).clamp(min=1e-9)).square().mean(0).sqrt()

    def logprobs() -> Tensor:
        return model(torch.tensor([calibration]), logits_to_keep=_COMPARED_TOKENS).logits[0].log_softmax(dim=-1)

    hooks = [linear.register_forward_pre_hook(record_input) for linear in linears.values()]
    float_logprobs = logprobs()
    for hook in hooks:
        hook.remove()

    pool = ThreadPool()
    for name, linear in reversed(linears.items()):  # the LM head is the largest, so it goes while memory is emptiest
        weight = checkpoint.weights[f"{name}.weight"].rows()
        # SmoothQuant: part of the size of large input channels moves into the weights.
        smoothing = (_abs_max(weight, 0).clamp(min=1e-6) / input_sizes[linear].clamp(min=1e-4)).sqrt()
        model.set_submodule(name, Int8Linear(weight.div_(smoothing), linear.bias, smoothing, pool))

    divergence = float(nn.functional.kl_div(logprobs(), float_logprobs, reduction="batchmean", log_target=True))
    if divergence <= _MAX_KL_DIVERGENCE:
        return None
    for name, linear in linears.items():
        model.set_submodule(name, linear)
    return f"8 bits change its predictions too much (a KL divergence of {divergence:.2f})"


class ThreadPool:
    """The C library's pool, with as many threads as torch uses."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p(kernel_library().pool_create(torch.get_num_threads(), _SPIN_MICROSECONDS))
        if not self.handle:
            raise Error("No more threads can be started. Free some memory, or set OMP_NUM_THREADS=1.")
        finalizer = weakref.finalize(self, kernel_library().pool_destroy, self.handle)
        finalizer.atexit = False


class _Matmul(ctypes.Structure):
    """`Matmul` in distillation_matmul.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("inputs", "factors", "weights", "scales", "quantized", "results")),
        *((name, ctypes.c_int32) for name in ("rows", "blocks", "panels", "use_avx512")),
    )


class Int8Linear(nn.Module):
    """A linear layer on the kernel in distillation_matmul.c, accurate to about 3%.

    Inputs are multiplied by `factors`, and then quantized in blocks of 128, so an outlier spoils only its own block.
    """

    use_avx512 = bool(torch.cpu.get_capabilities().get("avx512_bw"))

    def __init__(self, weight: Tensor, bias: Tensor | None, factors: Tensor, pool: ThreadPool) -> None:
        super().__init__()
        self._outputs = len(weight)
        self._padding = -weight.shape[1] % _BLOCK
        self._bias = bias
        self._factors = nn.functional.pad(factors, (0, self._padding))
        self._pool = pool
        panels = math.ceil(len(weight) / _PANEL)
        self._weights = torch.empty(panels, len(self._factors) // 4, _PANEL, 4, dtype=torch.uint8)
        self._scales = torch.empty(panels, _PANEL)
        for first in range(0, panels, _PANELS_AT_ONCE):
            end = first + _PANELS_AT_ONCE
            self._weights[first:end], self._scales[first:end] = _pack(weight[first * _PANEL : end * _PANEL])

    def forward(self, inputs: Tensor) -> Tensor:
        if self._padding:
            inputs = nn.functional.pad(inputs, (0, self._padding))
        assert inputs.dtype == torch.float32 and inputs.shape[-1] == len(self._factors)
        rows = inputs[..., 0].numel()
        blocks = len(self._factors) // _BLOCK
        quantized = torch.empty(rows, blocks, _BLOCK_BYTES, dtype=torch.uint8)
        results = torch.empty(*inputs.shape[:-1], self._scales.numel())
        tensors = (inputs.contiguous(), self._factors, self._weights, self._scales, quantized, results)
        matmul = _Matmul(*(tensor.data_ptr() for tensor in tensors), rows, blocks, len(self._scales), self.use_avx512)
        kernel_library().distillation_matmul(self._pool.handle, ctypes.byref(matmul))
        outputs = results[..., : self._outputs]
        return outputs if self._bias is None else outputs + self._bias


def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes weights for the kernel. Returns the values, [panels, inputs / 4, 16, 4], and scales, [panels, 16]."""
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % _BLOCK, 0, -len(weight) % _PANEL))
    channels = len(padded)
    # A block has two 16-bit sums. Of every four inputs, the first two go to one sum and the last two to the other.
    squares = padded.square().reshape(channels, -1, _BLOCK // 4, 4).sum(dim=2)
    largest_norms = squares.reshape(channels, -1, 2).sum(dim=2).amax(dim=1).sqrt()
    scales = torch.maximum(largest_norms / _MAX_WEIGHT_NORM, _abs_max(padded, 1) / _MAX_WEIGHT).clamp(min=1e-12)
    quantized = (padded / scales[:, None]).round_().add_(_ZERO_POINT)
    return quantized.reshape(channels // _PANEL, _PANEL, -1, 4).transpose(1, 2), scales.reshape(-1, _PANEL)


def _abs_max(weight: Tensor, dim: int) -> Tensor:
    """`weight.abs().amax(dim)`, without a copy of the weight."""
    return torch.maximum(weight.amax(dim), -weight.amin(dim))
