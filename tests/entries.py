def cached_entries(executor):
    """Each layer's keys and then its values, all [tokens, kv_heads, head_size]."""
    return executor.state.kv_cache.read(executor.length)
