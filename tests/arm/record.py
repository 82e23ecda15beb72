"""Records what bundles compute. The tests call it here, and run it as a program under qemu, where there is no torch.

The program reads a pickled list of `Case`s' fields from its first argument, and pickles what it finds to its second.
"""

import logging.handlers
import pickle
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import litert_executor as lx
from litert_executor.backends import weight_cache
from litert_executor.backends.cpu import kernel

CONTEXT = 192
TREE = lx.DraftTree(tokens=[7, 8, 9, 10, 11, 12, 13], parents=[-1, 0, 0, 1, 1, 3, 2])


class Case(NamedTuple):
    bundle: Path
    conversation: Path  # saved on this machine
    prompt_length: int

    def load(self):
        return lx.load(self.bundle, threads=2, context=CONTEXT)

    def save_conversation(self):
        with self.load() as llm, llm.conversation("Be brief.") as chat:
            chat.send("Name a river.", max_tokens=4)
            chat.save(self.conversation)

    def logits(self, llm):
        """The bits that each kind of pass gives."""
        executor = llm.executor
        executor.truncate(0)
        prompt = np.random.default_rng(0).integers(2, 266, self.prompt_length).tolist()
        logits = {"prefill": executor.prefill(prompt).copy()}
        logits["decode"] = executor.prefill([5]).copy()
        logits["tree"] = executor.verify(TREE).logits.copy()
        executor.commit([0, 2, 6])
        logits["decode after the tree"] = executor.prefill([6]).copy()
        assert all(np.isfinite(values).all() and values.std() for values in logits.values())
        return {name: values.view(np.uint32) for name, values in logits.items()}

    def next_turn(self, llm):
        """What the saved conversation gives when it goes on, with the MTP head's drafts, and what is logged."""
        logger, log = logging.getLogger("litert_executor"), logging.handlers.BufferingHandler(capacity=100)
        logger.addHandler(log)
        try:
            with llm.restore(self.conversation) as chat:
                result = chat.send("Another?", max_tokens=4, drafter="mtp")
        finally:
            logger.removeHandler(log)
        warnings = [entry.getMessage() for entry in log.buffer]
        return {"tokens": result.tokens, "reused_tokens": result.stats.reused_tokens, "warnings": warnings}

    def record(self):
        with self.load() as llm:
            return {"turn": self.next_turn(llm), "logits": self.logits(llm)}


if __name__ == "__main__":
    cases, output = map(Path, sys.argv[1:])
    # Deriving the graphs is most of the work under qemu, and is the same on every processor. So they share those.
    with mock.patch.object(weight_cache, "platform_name", lambda: "aarch64"):
        records = [Case(*fields).record() for fields in pickle.loads(cases.read_bytes())]
    output.write_bytes(pickle.dumps((kernel.instruction_set(), records)))
