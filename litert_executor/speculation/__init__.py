"""Speculative decoding: the drafters, the choice of a pass's width, and acceptance."""
