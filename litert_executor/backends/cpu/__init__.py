"""The CPU back end: attention as one fused operation, over a KV cache of its own."""
