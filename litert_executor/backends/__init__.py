"""Where graphs run: LiteRT's own accelerators, our CPU kernels, and the vendors' NPUs."""
