"""Plain decoding, with no drafts."""

from litert_executor.speculation.proposer import Setup


def make(setup: Setup) -> None:
    return None
