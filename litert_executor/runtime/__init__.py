"""The only code that touches LiteRT."""
