"""Speculative decoding: one interface over every drafter, the choice of width, and acceptance."""
