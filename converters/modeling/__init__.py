"""The model families as data, and the static decoder, of fixed shapes, that runs any of them."""
