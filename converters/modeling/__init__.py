"""Model families as data, and the static decoder that runs any of them."""
