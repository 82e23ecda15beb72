"""Checks that a position's logits do not depend on how it was reached."""

from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.executor.batch import common_prefix_length
from tests.strategies import path_to, spelled, trees
from tests.tiny import random_tokens


def assert_one_result_by_every_route(bundle):
    with lx.load(bundle, threads=1) as reference, lx.load(bundle, threads=3) as other:
        executor, one_by_one = other.executor, reference.executor
        text = random_tokens(executor.context - executor.widths[-1] - 1)

        def decoded(tokens):
            one_by_one.truncate(common_prefix_length(one_by_one.tokens, tokens[:-1]))
            return [one_by_one.prefill([token]) for token in tokens[len(one_by_one.tokens) :]][-1].tobytes()

        @settings(max_examples=15)
        @given(
            ends=st.sets(st.integers(1, len(text)), min_size=1, max_size=3),
            tree=trees(executor.widths[-1], range(2, 266)),
            choice=st.integers(0, 99),
        )
        def check(ends, tree, choice):
            executor.truncate(common_prefix_length(executor.tokens, text[: min(ends) - 1]))  # left by earlier examples
            for end in sorted(ends):
                assert executor.prefill(text[len(executor.tokens) : end]).tobytes() == decoded(text[:end])
            widths = [width for width in executor.widths if width >= len(tree)]
            for row, logits in enumerate(executor.verify(tree, widths[choice % len(widths)]).logits):
                assert logits.tobytes() == decoded(executor.tokens + spelled(tree, row))
            executor.commit(path_to(tree, choice % len(tree)))
            assert executor.prefill([9]).tobytes() == decoded(executor.tokens)

        check()
