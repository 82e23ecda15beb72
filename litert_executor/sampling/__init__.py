"""From logits to a token: logits processors, grammars and the sampler."""
