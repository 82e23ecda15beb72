"""Cuts a prompt into the cheapest run of fixed-length passes."""

from collections.abc import Collection

# What a pass costs beyond its rows, counted in rows: it reads every weight once. About 5 on AVX2, and 9 with VNNI.
# It is a constant so that a prompt is always cut the same way, which keeps plain quantized graphs repeatable.
PASS_OVERHEAD = 7


def plan_chunks(count: int, lengths: Collection[int]) -> list[int]:
    """The rows of each pass that prefills `count` tokens, longest first. Only the last pass is padded."""
    longest = max(lengths)
    whole, rest = divmod(count - 1, longest)
    cheapest = [(0, 0)]  # for each number of tokens: the cost, and the first pass
    for tokens in range(1, rest + 2):
        cheapest.append(min((PASS_OVERHEAD + rows + cheapest[max(tokens - rows, 0)][0], -rows) for rows in lengths))
    plan, tokens = [longest] * whole, rest + 1
    while tokens > 0:
        plan.append(-cheapest[tokens][1])
        tokens -= plan[-1]
    return plan
