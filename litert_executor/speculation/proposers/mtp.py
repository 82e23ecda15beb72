"""Drafts from the bundle's MTP head alone."""

from litert_executor.errors import OptionError
from litert_executor.speculation.proposer import Proposer, Setup, growing_drafter


def make(setup: Setup) -> Proposer:
    if setup.step is None:
        raise OptionError(
            "This bundle has no MTP head. Train one with `litert-executor train-drafter CHECKPOINT -o HEAD`, "
            "and add it with `litert-executor convert SOURCE --mtp HEAD -o OUT.litertlm`, where SOURCE is the "
            "bundle or the checkpoint. Or use the drafter 'auto'.",
            option="drafter",
        )
    return Proposer(growing_drafter(setup, memory=None))
