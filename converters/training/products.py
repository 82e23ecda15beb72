"""The teacher's linear layers in 8 bits, on x86. They are most of what training a large model's head costs."""

import ctypes
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.library import kernel_library
from litert_executor.errors import Error

# As rough.c has them.
_PANEL, _SPAN, _SPAN_BYTES, _OFFSET = 16, 128, 136, 64
_WEIGHT_NORM = 124  # rounding adds up to 4
_LARGEST_WEIGHT = 63  # a bit more, and AVX2's sums of two products overflow
_CHANNELS_AT_ONCE = 1024
_CHECKED_TOKENS, _FURTHEST = 64, 0.15  # in KL divergence from float. Sound models have about 0.02.
_SPIN_MICROSECONDS = 5  # torch's threads need the same cores in between


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("inputs", "factors", "weights", "scales", "rounded", "results")),
        *((name, ctypes.c_int32) for name in ("rows", "spans", "panels", "is_wide")),
    )


class Threads:
    """As many as torch has."""

    def __init__(self) -> None:
        if not (address := kernel_library().pool_create(torch.get_num_threads(), _SPIN_MICROSECONDS)):
            raise Error("No more threads can be started. Free some memory, or set OMP_NUM_THREADS=1.")
        self.pool = ctypes.c_void_p(address)
        weakref.finalize(self, kernel_library().pool_destroy, self.pool).atexit = False


class RoughProduct:
    """Rows times a matrix, to within about 3%. Every 128 inputs have their own scale, which contains outliers."""

    is_wide = bool(torch.cpu.get_capabilities().get("avx512_bw"))

    def __init__(self, weight: Tensor, factors: Tensor, threads: Threads) -> None:
        """Inputs are multiplied by `factors` first."""
        self._outputs, self._padding, self._threads = len(weight), -weight.shape[1] % _SPAN, threads
        self._factors = nn.functional.pad(factors, (0, self._padding))
        panels = -(-len(weight) // _PANEL)
        self._weights = torch.empty(panels, len(self._factors) // 4, _PANEL, 4, dtype=torch.uint8)
        self._scales = torch.empty(panels, _PANEL)
        at_once = _CHANNELS_AT_ONCE // _PANEL
        parts = zip(
            weight.split(_CHANNELS_AT_ONCE), self._weights.split(at_once), self._scales.split(at_once), strict=True
        )
        for given, weights, scales in parts:
            padded = nn.functional.pad(given, (0, self._padding, 0, -len(given) % _PANEL))
            squares = padded.square().reshape(len(padded), -1, _SPAN // 4, 4).sum(dim=2)
            norms = squares.reshape(len(padded), -1, 2).sum(dim=2).amax(dim=1).sqrt()
            steps = torch.maximum(norms / _WEIGHT_NORM, _peaks(padded, 1) / _LARGEST_WEIGHT).clamp(min=1e-12)
            whole = (padded / steps[:, None]).round_().add_(_OFFSET)
            weights.copy_(whole.reshape(len(weights), _PANEL, -1, 4).transpose(1, 2))
            scales.copy_(steps.reshape(scales.shape))

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = nn.functional.pad(inputs, (0, self._padding)) if self._padding else inputs
        assert (inputs.dtype, inputs.shape[-1]) == (torch.float32, len(self._factors))
        inputs, rows, spans = inputs.contiguous(), inputs[..., 0].numel(), len(self._factors) // _SPAN
        rounded = torch.empty(rows, spans, _SPAN_BYTES, dtype=torch.uint8)
        results = torch.empty(*inputs.shape[:-1], self._scales.numel())
        tensors = (inputs, self._factors, self._weights, self._scales, rounded, results)
        job = _Job(*(tensor.data_ptr() for tensor in tensors), rows, spans, len(self._scales), self.is_wide)
        kernel_library().rough_run(self._threads.pool, ctypes.byref(job))
        return results[..., : self._outputs]


class _Int8Linear(nn.Module):
    """Large input channels are evened out into the weights (SmoothQuant)."""

    def __init__(self, weight: Tensor, bias: Tensor | None, input_peaks: Tensor, threads: Threads) -> None:
        """It overwrites `weight`."""
        super().__init__()
        evening = (_peaks(weight, 0).clamp(min=1e-6) / input_peaks.clamp(min=1e-4)).sqrt()
        self._product, self._bias = RoughProduct(weight.div_(evening), evening, threads), bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._product(inputs)
        return outputs if self._bias is None else outputs + self._bias


def _peaks(weight: Tensor, dim: int) -> Tensor:
    """The largest magnitudes, without a copy of the weight."""
    return torch.maximum(weight.amax(dim), -weight.amin(dim))


def obstacle() -> str | None:
    """Why the products cannot run here, if they cannot."""
    return kernel.obstacle() if torch.cpu.get_capabilities().get("avx2") else "this processor has no AVX2"


@torch.no_grad()
def use_int8(checkpoint: Checkpoint, sample: Sequence[int]) -> str | None:
    """Replaces the model's linear layers, or says why not. `sample` shows how large each channel gets."""
    if cause := obstacle():
        return cause
    model, threads = checkpoint.model, Threads()
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    peaks: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0][0].abs()
        peaks[module] = (rows / rows.amax(-1, keepdim=True).clamp(min=1e-9)).square().mean(0).sqrt()

    def predictions() -> Tensor:
        return model(torch.tensor([sample]), logits_to_keep=_CHECKED_TOKENS).logits[0].log_softmax(dim=-1)

    hooks = [linear.register_forward_pre_hook(record) for linear in linears.values()]
    exact = predictions()
    for hook in hooks:
        hook.remove()
    for name, linear in reversed(linears.items()):  # the LM head, the largest, while the others take no memory
        weight = checkpoint.weights[f"{name}.weight"].rows()
        model.set_submodule(name, _Int8Linear(weight, linear.bias, peaks[linear], threads))
    distance = float(nn.functional.kl_div(predictions(), exact, reduction="batchmean", log_target=True))
    if distance <= _FURTHEST:
        return None
    for name, linear in linears.items():
        model.set_submodule(name, linear)
    return f"8 bits change its predictions too much (a KL divergence of {distance:.2f})"
