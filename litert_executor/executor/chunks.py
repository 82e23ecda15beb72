"""Cuts a prompt into the cheapest run of fixed-length passes."""

from collections.abc import Collection

# What a pass costs beyond its rows, counted in rows: it reads every weight once. About 5 on AVX2, and 9 with VNNI.
# It is a constant so that a prompt is always cut the same way, which keeps plain quantized graphs repeatable.
PASS_OVERHEAD = 7


def first_chunk(count: int, lengths: Collection[int]) -> int:
    """The rows of the first pass that prefills `count` tokens. The longest come first, and only the last is padded."""
    if count > (longest := max(lengths)):
        return longest
    cheapest = [(0, 0)]  # for each number of tokens: the cost, and minus the first pass
    for tokens in range(1, count + 1):
        cheapest.append(min((PASS_OVERHEAD + rows + cheapest[max(tokens - rows, 0)][0], -rows) for rows in lengths))
    return -cheapest[count][1]
