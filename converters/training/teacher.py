"""The main model during training: as the teacher that generates the data, and as the tables that the head shares."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, LM_HEAD
from converters.modeling.decoder import capped
from converters.reports import Reports
from converters.training.kernels import HEAD_SIZE_MULTIPLE, Int8Linear, ThreadPool, abs_max, attend_in_half
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.backends.cpu import kernel
from litert_executor.text.tokenizer import JsonTokenizer

CALIBRATION_TOKENS = 256
_ATTENTION_NAME = "litert_executor_teacher"  # in transformers' registry
_COMPARED_TOKENS = 64  # at the end of the calibration text
_MAX_KL_DIVERGENCE = 0.15  # of int8 from float. Most models have about 0.02.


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
        self._pool: ThreadPool | None = None  # if attention runs on our kernel, over a float16 cache
        if device.type == "cpu":
            failure = quantize_linears(checkpoint, calibration)
            head_sizes = [layer.head_size for layer in checkpoint.spec.attention_layers.values()]
            if not failure and not any(size % HEAD_SIZE_MULTIPLE for size in head_sizes):
                self._pool = ThreadPool()
            if failure and reports:
                reports.send(warning=f"The teacher model runs in float, which is several times slower: {failure}.")
        transformers.AttentionInterface.register(_ATTENTION_NAME, _attend)
        checkpoint.model.set_attn_implementation(_ATTENTION_NAME)
        self._model = checkpoint.model.to(device)
        self._device = device
        self._spec = checkpoint.spec
        self._rope = checkpoint.ropes[0]
        self._state_shapes = checkpoint.geometry.states
        self._cache_type = torch.half if self._pool else torch.float
        self.start_batch(0, 0)

    def bytes_per_text(self, length: int) -> int:
        channels = sum(layer.kv_heads * layer.head_size for layer in self._spec.attention_layers.values())
        return 2 * channels * length * self._cache_type.itemsize + 4 * sum(map(math.prod, self._state_shapes))

    def start_batch(self, texts: int, slots: int) -> None:
        """Allocates an empty KV cache. A layer that shares another's cache gets a copy of its own here."""
        self._length = 0
        self.in_shared_prefix = True  # whether all texts have had the same tokens so far
        self._caches: dict[int, Tensor] = {}  # by layer; this frees the last batch's first
        for index, layer in self._spec.attention_layers.items():
            shape = (2, texts, layer.kv_heads, slots, layer.head_size)
            self._caches[index] = torch.empty(shape, dtype=self._cache_type, device=self._device)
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
            pool=self._pool,
        ).last_hidden_state

    @torch.inference_mode()
    def logits(self, hidden_states: Tensor) -> Tensor:
        return capped(self._spec, self._model.lm_head(hidden_states).mul_(self._spec.logit_factor))

    def cache_parts(self, reads: Reads) -> Tensor:
        """The keys and values that a head reads, as a bundle caches them: [texts, parts, 2, kv_heads, L, head_size]."""
        caches = list(self._caches.values())
        parts = [caches[layer][:, :, heads, : self._length].cpu() for layer, heads in reads.places()]
        keys, values = torch.stack(parts, dim=2)
        return torch.stack([self._rope.as_cached(keys.float()).half(), values.half()], dim=2)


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
    pool: ThreadPool | None,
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
    keys = keys[:texts, :, -slots:]
    values = values[:texts, :, -slots:]
    if pool:
        output = attend_in_half(pool, grouped * scaling, keys, values, is_visible)
    else:
        output = nn.functional.scaled_dot_product_attention(grouped, keys, values, is_visible, scale=scaling)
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
        smoothing = (abs_max(weight, 0).clamp(min=1e-6) / input_sizes[linear].clamp(min=1e-4)).sqrt()
        model.set_submodule(name, Int8Linear(weight.div_(smoothing), linear.bias, smoothing, pool))

    divergence = float(nn.functional.kl_div(logprobs(), float_logprobs, reduction="batchmean", log_target=True))
    if divergence <= _MAX_KL_DIVERGENCE:
        return None
    for name, linear in linears.items():
        model.set_submodule(name, linear)
    return f"8 bits change its predictions too much (a KL divergence of {divergence:.2f})"
