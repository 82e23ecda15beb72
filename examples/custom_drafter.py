"""A drafter that expects the answer that was given last time.

python examples/custom_drafter.py MODEL
"""

import sys
from collections.abc import Sequence

import litert_executor as lx


class LastAnswer(lx.Drafter):
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens

    def start(self, prompt: Sequence[int]) -> None:
        self.prompt_length = len(prompt)

    def propose(self, sequence: Sequence[int], budget: int) -> lx.DraftTree:
        ahead = self.tokens[len(sequence) - self.prompt_length :]
        return lx.DraftTree.chain([sequence[-1], *ahead[: budget - 1]])


with lx.load(sys.argv[1]) as llm:
    first = llm.generate("Why is the sky blue?", max_tokens=48, drafter="none")
    again = llm.generate("Why is the sky blue?", max_tokens=48, drafter=LastAnswer(first.tokens))
print(again.text)
print(f"{first.stats.decode_passes} passes without drafts, and {again.stats.decode_passes} with them.")
