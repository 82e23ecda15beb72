"""The shapes that LiteRT-LM's NPU executor (0.18) can run. It guesses layouts from them, and fails silently."""

from collections.abc import Collection

from litert_executor.bundle.manifest import LongRope


def litert_lm_obstacle(context: int, head_size: int, longrope: LongRope | None = None) -> str | None:
    """Why LiteRT-LM would give wrong text from a bundle, if it would."""
    if context % 64:
        return f"its masks need a context that is a multiple of 64, not {context:,}"
    if context <= head_size:
        return f"its cache update needs a context above the head size, {head_size}"
    if longrope and context > longrope["length"]:
        return (
            f"it cannot switch a longrope, so texts of up to {longrope['length']:,} tokens get the factors of longer "
            f"ones, unless --context is at most {longrope['length']}"
        )
    return None


def litert_lm_prefill_rows(
    longest: int, context: int, head_sizes: Collection[int], window: int | None, *, may_double: bool
) -> int:
    """Rows near `longest` that LiteRT-LM can prefill with.

    Its cache update writes whole chunks, so they must divide the context, and it cannot tell which way round a square
    slice is, so they must not equal a head size. Its masks take all the rows of a pass to be in the sliding window.
    """
    most = 2 * longest if may_double and longest in head_sizes and 2 * longest < context else longest
    most = min(most, window or most)
    return next((rows for rows in range(most, 1, -1) if context % rows == 0 and rows not in head_sizes), longest)
