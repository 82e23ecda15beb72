"""Runs a model, and then an executor, in a LiteRT environment that the app owns.

python examples/shared_environment.py BUNDLE
"""

import sys

from ai_edge_litert.environment import Environment

import litert_executor as lx

bundle = sys.argv[1]
with Environment.create() as environment:
    with lx.load(bundle, environment=environment) as llm:
        result = llm.generate("Name three rivers.", max_tokens=24)
        print(result.text)

    # The model has closed, and the environment is still ours. One layer down, check three tokens in one pass.
    with lx.NpuExecutor(environment, lx.Bundle.open(bundle)) as executor:
        executor.prefill(result.prompt_tokens)
        scores = executor.verify(lx.DraftTree.chain(result.tokens[:3]))
        print(f"Expected {result.tokens[1:4]}, and one pass gave {scores.logits.argmax(axis=1).tolist()}.")
