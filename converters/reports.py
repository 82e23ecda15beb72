"""Tells the parent process how its job goes, one JSON object a line."""

import json
from typing import TextIO

STEPS = (
    "fetching the checkpoint",
    "loading the checkpoint",
    "exporting the small graphs",
    "exporting the decoder",
    "checking it against transformers",
    "making every shape",
    "exporting the MTP drafter",
    "calibrating",
    "packing the bundle",
)


class Reports:
    def __init__(self, channel: TextIO) -> None:
        self._channel = channel

    def step(self, name: str) -> None:
        self.send(progress=f"{name} ({STEPS.index(name) + 1}/{len(STEPS)})")

    def send(self, **fields: object) -> None:
        print(json.dumps(fields), file=self._channel, flush=True)
