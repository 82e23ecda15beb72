"""Checks the signatures that will run a bundle in the CPU/GPU layout against its own one-row `decode`.

Both sides are twins, so any difference beyond float32's rounding is a fault. A text runs from position 0, and again
late in a cache that holds noise, where ropes have turned and sliding windows hide something.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu.attention_extraction import Caches, cache_sizes
from litert_executor.backends.kv_cache import KvTensors
from litert_executor.backends.litert.graph import Signature, place_chain
from litert_executor.bundle import contract, cpu_layout
from litert_executor.executor.executor import Executor
from litert_executor.executor.stages import Stages
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import twin
from litert_executor.graph.dataflow import PatternError

TOLERANCE = 1e-4  # as a share of the spread of a row's logits. Another row's logits would have about 1.
_TEXT_TOKENS = 12
_PROMPT_TOKENS = 5  # of those, which a prefill takes
_LATEST_START = 1100  # past Gemma's windows
_SPECIAL_TOKENS = 16  # the first ones. A graph may treat padding in its own way.
_TEST_SLOT = 2  # is written first, to find the caches' slot axes

_Floats = NDArray[np.float32]


class Trial(NamedTuple):
    """The outputs of the bundle's own decode and drafter on a short text."""

    cached: KvTensors  # the noise before it
    tokens: list[int]
    logits: _Floats  # [tokens, vocabulary]
    draft: _Floats | None  # the drafter's hidden state after the whole text and then its first token

    @property
    def start(self) -> int:
        return len(self.cached[0])


class Reference:
    """Runs the twins of the bundle's own decode and drafter, which share their caches."""

    def __init__(self, decode: Signature, drafter: Signature | None, stages: Stages) -> None:
        self._decode = decode
        self._drafter = drafter
        self._stages = stages
        self._random = np.random.default_rng(0)
        self._buffers = contract.caches_among(decode.inputs)
        vocabulary = min(decode.outputs[contract.LOGITS].shape[-1], twin.TOKENS)
        self._tokens = self._random.integers(_SPECIAL_TOKENS, vocabulary, _TEXT_TOKENS).tolist()
        self._step(self._tokens[0], _TEST_SLOT)
        axes = [_slot_axis(cache.fetch()) for cache in self._buffers]
        # Noise is as large as the keys and values that were just written, so that attention is as sharp as usual.
        self._spreads = [
            cache.fetch().take(_TEST_SLOT, axis).std() for cache, axis in zip(self._buffers, axes, strict=True)
        ]
        shapes = [cache.shape for cache in self._buffers]
        self.caches = Caches(
            sizes=cache_sizes(shapes, axes),
            slots=max(shape[axis] for shape, axis in zip(shapes, axes, strict=True)),
            slot_axes=axes,
            window=stages.window,
            states=[cpu_layout.state_shape(state.shape) for state in contract.states_among(decode.inputs)],
        )

    def trials(self) -> list[Trial]:
        tokens = self._tokens[: self.caches.slots - 1]
        early = self._trial(tokens, 0)
        if not np.isfinite(early.logits).all():
            raise PatternError("its decode gives logits that are not numbers")
        self._fill(self._noise(self.caches.slots))
        if not _errors(self._step(tokens[0], 0), early.logits[0]) <= TOLERANCE:
            raise PatternError("its mask does not hide later slots")
        return [early, self._trial(tokens, min(self.caches.slots - len(tokens) - 1, _LATEST_START))]

    def _trial(self, tokens: list[int], start: int) -> Trial:
        cached = self._noise(start)
        self._fill(cached)
        logits = np.stack([self._step(token, position) for position, token in enumerate(tokens, start)])
        if not self._drafter:
            return Trial(cached, tokens, logits, None)
        place_chain(self._drafter.inputs, start + len(tokens) - 1, 1, self._stages.window)
        embedding, _ = self._stages.embedders[contract.EMBEDDINGS].run(tokens[:1])
        hidden_state = self._decode.outputs[contract.ACTIVATIONS].fetch()
        self._drafter.inputs[contract.ACTIVATIONS].write(np.concatenate([embedding, hidden_state], axis=-1))
        self._drafter.run()
        return Trial(cached, tokens, logits, self._drafter.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, 0].copy())

    def _noise(self, length: int) -> KvTensors:
        length = min(length, _LATEST_START)
        normal = self._random.standard_normal
        sizes = [size for size in self.caches.sizes for _ in "kv"]
        return [normal((length, *size), np.float32) * spread for size, spread in zip(sizes, self._spreads, strict=True)]

    def _fill(self, cached: KvTensors) -> None:
        """Puts keys and values into the slots of their positions, which in a ring go round. States become zero."""
        for state in contract.states_among(self._decode.inputs):
            state.clear()
        for cache, axis, tensor in zip(self._buffers, self.caches.slot_axes, cached, strict=True):
            cache.clear()
            positions = np.arange(len(tensor))[-cache.shape[axis] :]
            with cache.editing() as slots:
                np.moveaxis(slots, axis, 1)[0, positions % cache.shape[axis]] = tensor[positions]

    def _step(self, token: int, position: int) -> _Floats:
        place_chain(self._decode.inputs, position, 1, self._stages.window)
        self._stages.embed(self._decode.inputs, [token])
        self._decode.run()
        return self._decode.outputs[contract.LOGITS].fetch()[0, 0].copy()


def _slot_axis(cache: NDArray[Any]) -> int:
    """The axis of the slots, in a cache of which only `_TEST_SLOT` has been written. Its shape may be ambiguous."""
    written = np.nonzero(cache)
    axes = [axis for axis in (1, 2, 3) if len(written[axis]) and (written[axis] == _TEST_SLOT).all()]
    if not axes:
        raise PatternError("its decode does not write one slot of each cache")
    return max(axes, key=lambda axis: cache.shape[axis])


def compare(executor: Executor, trials: Sequence[Trial]) -> None:
    """Raises `PatternError` if any row of any of the executor's signatures disagrees with a trial."""
    for trial in trials:
        for subject, actual, expected in _outputs(executor, trial):
            error = _errors(actual, expected).max()
            if not error <= TOLERANCE:
                raise PatternError(
                    f"{subject} differs from its own decode's results by {error:.2g} after {trial.start} tokens, "
                    f"where {TOLERANCE:g} is allowed"
                )


def _errors(actual: _Floats, expected: _Floats) -> _Floats:
    return np.sqrt(np.square(actual - expected).mean(axis=-1)) / expected.std(axis=-1)


def _outputs(executor: Executor, trial: Trial) -> Iterator[tuple[str, _Floats, _Floats]]:
    """For each signature: its description, the rows that it gives, and the trial's."""
    _, tokens, logits, draft = trial
    for rows in executor.prefill_lengths[1:]:
        _restart(executor, trial)
        last_row = executor.prefill_chunk(tokens[:_PROMPT_TOKENS], rows)
        if last_row is not None:
            yield f"the last row of a prefill of {rows} rows", last_row, logits[_PROMPT_TOKENS - 1]
        following = slice(executor.length - trial.start, _PROMPT_TOKENS + 2)  # they show whether the KV cache is right
        decoded = [executor.prefill([token]) for token in tokens[following]]
        yield f"a prefill of {rows} rows", np.stack(decoded), logits[following]
    for width in reversed(executor.widths):
        _restart(executor, trial)
        step = max(width - 1, 1)
        passes = [_verify(executor, tokens[at : at + step], width) for at in range(0, len(tokens), step)]
        yield f"a pass of {width} rows", np.concatenate(passes), logits
    if draft is not None and executor.has_drafter:
        yield "its drafter", executor.draft(tokens[0], None).hidden_state, draft


def _restart(executor: Executor, trial: Trial) -> None:
    """Gives the executor a sequence that holds the trial's noise."""
    executor.state = state = executor.runner.new_state()
    if trial.start:
        state.kv_cache.write(0, trial.cached)
        state.tokens = [0] * trial.start
        if state.recurrent:
            state.recurrent.restore({trial.start: state.recurrent.layout.start.numbers})


def _verify(executor: Executor, tokens: list[int], width: int) -> _Floats:
    """Verifies and commits a chain, and returns its logits. Where trees work, a wrong branch lies in row 1."""
    tree = DraftTree.chain(tokens)
    path = list(range(len(tokens)))
    if executor.takes_trees and width > 1:
        path = [0, *range(2, len(tokens) + 1)]
        tree = DraftTree([tokens[0], tokens[0] - 1, *tokens[1:]], [-1, 0, *path[:-1]])
    logits = executor.verify(tree, width).logits[path]
    executor.commit(path)
    return logits
