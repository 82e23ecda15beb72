"""The shapes that stock LiteRT-LM's NPU executor (0.18) can run. It guesses layouts from them, and fails silently."""


def stock_obstacle(context: int, head_size: int) -> str | None:
    """Why stock would give wrong text from a bundle, if it would."""
    if context % 64:
        return f"its masks need a context that is a multiple of 64, not {context:,}"
    if context <= head_size:
        return f"its cache update needs a context above the head size, {head_size}"
    return None


def stock_prefill_rows(longest: int, context: int, head_size: int) -> int:
    """Rows near `longest` that stock can prefill with.

    Its cache update writes whole chunks, so they must divide the context, and it cannot tell which way round a square
    slice is, so they must not equal the head size.
    """
    most = 2 * longest if longest == head_size and 2 * longest < context else longest
    return next((rows for rows in range(most, 1, -1) if context % rows == 0 and rows != head_size), longest)
