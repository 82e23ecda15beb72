import numpy as np


def cached_entries(executor):
    """Each layer's keys and then its values, all [tokens, kv_heads, head_size]."""
    entries = [np.empty((executor.length, *part.shape[1:]), part.dtype) for part in executor.empty_entries()]
    executor.read_entries(0, entries)
    return entries
