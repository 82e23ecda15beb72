"""Tells the parent process how its job goes, one JSON object a line."""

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


class Reports:
    def __init__(self, channel: TextIO) -> None:
        self._channel = channel

    def step(self, name: str, detail: str = "") -> None:
        self.send(progress=f"{name}{detail} ({STEPS.index(name) + 1}/{len(STEPS)})")

    def send(self, **fields: object) -> None:
        print(json.dumps(fields), file=self._channel, flush=True)
