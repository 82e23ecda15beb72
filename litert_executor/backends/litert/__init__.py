"""Plain graphs, through LiteRT's C API."""
