"""Tokens per pass of a head alone, greedy and at width 4, without running the main model again for each head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import litert_executor as lx
from converters.training.borrowed import Borrowed
from converters.training.chains import Chains
from drafters.head_file import Reads
from drafters.mtp_head import Cache, Head, Place
from litert_executor.executor.draft_step import Guess
from litert_executor.speculation.growth import GrowingDrafter, Prices

Recording = dict[str, torch.Tensor]
_WIDTH, _STEP_PRICE = 4, 0.005  # as the engine has it for a fixed width


def record(llm: lx.Model, answer: lx.Result, reads: Reads) -> Recording:
    """What a head sees of the model's greedy answer. Call it straight after `generate`, to spare a second prefill."""
    executor, prompt, tokens = llm.executor, answer.prompt_tokens, answer.prompt_tokens + answer.tokens
    executor.truncate(len(prompt) - 1)
    assert executor.tokens == prompt[:-1]
    states = []
    while rest := tokens[executor.length :][: executor.widths[-1]]:
        states.append(executor.verify(lx.DraftTree.chain(rest)).activations)
        executor.commit(range(len(rest)))
    entries = [np.empty((len(tokens), *part.shape[1:]), part.dtype) for part in executor.empty_entries()]
    executor.read_entries(0, entries)
    caches = np.array([[entries[2 * layer + kind][:, heads] for kind in (0, 1)] for layer, heads in reads.places()])
    found = {"tokens": np.array(tokens), "states": np.concatenate(states), "caches": caches.swapaxes(2, 3).copy()}
    return {name: torch.from_numpy(array) for name, array in found.items()}


@torch.no_grad()
def tokens_per_pass(head: Head, borrowed: Borrowed, recordings: Sequence[Recording]) -> float:
    counts = [_replayed(head, borrowed, one) for one in recordings]
    return sum(tokens for tokens, _ in counts) / sum(passes for _, passes in counts)


def _replayed(head: Head, borrowed: Borrowed, recording: Recording) -> tuple[int, int]:
    tokens, states, caches = recording["tokens"].tolist(), recording["states"], recording["caches"].float()
    chains, first = Chains(head, borrowed), len(tokens) - len(states) + 1
    cached, passes = first, 0

    def step(token: int, state: Any) -> Guess:
        angles = (cached * borrowed.frequencies).reshape(1, 1, 1, -1)
        before = states[cached - first] if state is None else torch.from_numpy(state)
        inputs = torch.cat([borrowed.embeddings(torch.tensor([token]))[0], before])[None, None]
        parts = [Cache(keys[None, :, :cached], values[None, :, :cached].mT) for keys, values in caches]
        guess = head(inputs, Place(angles.cos(), angles.sin(), torch.zeros(1, 1, 1, cached)), parts)
        found = chains.probabilities(guess, recording["tokens"][None, :cached])[0, 0].numpy()
        return Guess(np.arange(len(found)), found, guess.hidden_states[0, 0].numpy())

    drafter = GrowingDrafter(step, lambda: Prices({_WIDTH: 1.0}, _STEP_PRICE), None, memory=None)
    while cached + 1 < len(tokens):
        tree, row = drafter.propose(tokens[: cached + 1], _WIDTH), 0
        children = {edge: child for child, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        cached, passes = cached + 1, passes + 1
        while cached + 1 < len(tokens) and (row := children.get((row, tokens[cached]), 0)):
            cached += 1
    return cached - first, passes
