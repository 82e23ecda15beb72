"""Prompt lookup."""

from litert_executor.drafters.prompt_lookup import PromptLookupDrafter
from litert_executor.speculation.proposer import Proposer, Setup


def make(setup: Setup) -> Proposer:
    return Proposer(PromptLookupDrafter())
