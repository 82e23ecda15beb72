"""What the checks of single signatures need for a hybrid: its states along the text, and a pass's part in them."""

from collections.abc import Collection

import numpy as np

from litert_executor.backends.litert import states
from litert_executor.backends.litert.graph import Signature
from litert_executor.backends.recurrent import RecurrentState, StateLayout
from litert_executor.bundle import contract
from litert_executor.check.golden import Sketches, sketch


class TextStates:
    """Snapshots of one text: at some wanted lengths, and as far as it has been run."""

    def __init__(self, layout: StateLayout, wanted: Collection[int]) -> None:
        self._layout = layout
        self._wanted = {0, *wanted}
        self._snapshots = {0: layout.start}

    def after(self, length: int) -> RecurrentState:
        """The state after so many tokens. Where the text has not run that far, it is all zeros, as its keys are."""
        state = RecurrentState(self._layout)
        state.snapshots = [self._snapshots.get(length) or self._layout.allocate(length)]
        return state

    def extend(self, signature: Signature, start: int, rows: int) -> None:
        """Takes in the chain that a signature has just run after `start` tokens."""
        source = self._snapshots[start] if start in self._wanted else self._snapshots.pop(start)
        for length in {start + rows, *(length for length in self._wanted if start < length < start + rows)}:
            self._snapshots[length] = self._layout.allocate(length)
            states.replay(self._layout, source, self._snapshots[length], signature, range(length - start))

    def next_state_error(self, signature: Signature, start: int, rows: int) -> float:
        """The largest relative error of the whole states that a signature gives LiteRT-LM, against our own replay."""
        replayed = self._layout.allocate(start + rows)
        states.replay(self._layout, self.after(start).present, replayed, signature, range(rows))
        errors = [
            np.linalg.norm(signature.outputs[contract.next_state_name(number)].fetch() - own) / np.linalg.norm(own)
            for number, own in enumerate(self._layout.tensors(replayed))
        ]
        return float(np.nan_to_num(errors, nan=np.inf).max())


def state_sketches(signature: Signature, rows: int) -> Sketches:
    """Sketches what a commit would take from the first rows of a signature's last pass."""
    names = map(contract.state_rows_name, range(len(contract.states_among(signature.inputs))))
    return {name: sketch(np.moveaxis(signature.outputs[name].fetch(), -2, 0)[:rows]) for name in names}
