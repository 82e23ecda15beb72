"""A hybrid's states in plain graphs. The host writes them before each pass, and replays the accepted rows after it.

The replay is in float32, so the rounding of an NPU's float16 does not build up in the state.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Signature
from litert_executor.backends.recurrent import Snapshot, StateLayout
from litert_executor.bundle import contract

_Floats = NDArray[np.float32]


def write_states(layout: StateLayout, snapshot: Snapshot, signature: Signature) -> None:
    for buffer, state in zip(contract.states_among(signature.inputs), layout.tensors(snapshot), strict=True):
        buffer.write(state)


def replay(layout: StateLayout, source: Snapshot, target: Snapshot, signature: Signature, rows: Sequence[int]) -> None:
    """Writes to `target` what `source` becomes after these rows of the signature's last pass."""
    for number, (before, after) in enumerate(zip(layout.tensors(source), layout.tensors(target), strict=True)):
        accepted = signature.outputs[contract.state_rows_name(number)].fetch().take(rows, axis=-2)
        if contract.is_window(before.shape):
            after[...] = np.concatenate([before, accepted], axis=1)[:, len(rows) :]
        else:
            _replay_recurrence(before, after, accepted)


def _replay_recurrence(before: _Floats, after: _Floats, rows: _Floats) -> None:
    """The states are [1, heads, key_size, value_size], and `rows` is as `contract.state_rows_shape` says."""
    keys, deltas, log_decays = np.split(rows, [before.shape[2], rows.shape[3] - 1], axis=3)
    from_row_on = log_decays[:, :, ::-1].cumsum(axis=2, dtype=np.float64)[:, :, ::-1]
    decayed_keys = keys * np.exp(from_row_on - log_decays).astype(np.float32)
    np.multiply(before, np.exp(from_row_on[:, :, :1]).astype(np.float32), out=after)
    after += decayed_keys.mT @ deltas
