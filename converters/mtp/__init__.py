"""The multi-token-prediction head: its network, its training and its export."""
