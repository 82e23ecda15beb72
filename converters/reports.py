"""The converter process's reports to its parent, one JSON object a line."""

import dataclasses
import json
from typing import TextIO

STEPS = (
    "fetching the checkpoint",
    "loading the checkpoint",
    "running it in transformers",
    "exporting the small graphs",
    "exporting the decoder",
    "exporting the MTP drafter",
    "calibrating",
    "comparing it with the float model",
    "packing the bundle",
)


@dataclasses.dataclass(frozen=True)
class Reports:
    """Writes what `litert_executor.api.conversion` shows to the user."""

    channel: TextIO

    def step(self, name: str, detail: str = "") -> None:
        """Reports that a conversion has reached one of `STEPS`."""
        self.send(progress=f"{name}{detail} ({STEPS.index(name) + 1}/{len(STEPS)})")

    def send(self, **fields: object) -> None:
        """Sends one of `progress`, `note`, `warning` and `error`. An error of the system also has `errno`."""
        print(json.dumps(fields), file=self.channel, flush=True)
