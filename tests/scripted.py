"""Drafters that know the true text, and so can be as right or as wrong as a test needs."""

import random
import weakref

import litert_executor as lx
from litert_executor.sampling.sampler import Sampler


class Right(lx.Drafter):
    """Proposes the true continuation, and zeros past its end."""

    def __init__(self, text):
        self.text = list(text)

    def ahead(self, sequence, count):
        return (self.text[len(sequence) :] + [0] * count)[:count]

    def propose(self, sequence, budget):
        return lx.DraftTree.chain([sequence[-1], *self.ahead(sequence, budget - 1)])


class Wrong(Right):
    def ahead(self, sequence, count):
        return [(token + 1) % 300 for token in super().ahead(sequence, count)]


class Branching(Right):
    """Proposes random trees of true and false tokens, in which siblings often repeat a token."""

    def propose(self, sequence, budget):
        chance, true = random.Random(len(sequence)), self.ahead(sequence, budget)
        tokens, parents, depths = [sequence[-1]], [-1], [0]
        for row in range(1, chance.randint(1, budget)):
            parents.append(parent := chance.randrange(row))
            depths.append(depths[parent] + 1)
            tokens.append(true[depths[parent]] if chance.random() < 0.7 else chance.randrange(300))
        return lx.DraftTree(tokens, parents)


_SCRIPTED = {"right": Right, "wrong": Wrong, "branching": Branching}
EVERY_DRAFTER = ["none", "context", "lookahead", "mtp", "auto", *_SCRIPTED]


def make_drafter(name, true_text):
    return _SCRIPTED[name](true_text) if name in _SCRIPTED else name


def say(monkeypatch, tokenizer, *replies):
    """Makes the model give these replies in turn, for what a random model would never write."""
    waiting, scripts = list(replies), weakref.WeakKeyDictionary()

    def draw(sampler, logits, position):
        if sampler not in scripts:
            scripts[sampler] = position, tokenizer(waiting.pop(0)).input_ids
        begin, tokens = scripts[sampler]
        return [*tokens[position - begin :], tokenizer.eos_token_id][0]

    monkeypatch.setattr(Sampler, "draw", draw)
