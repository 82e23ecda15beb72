"""Measurements against stock LiteRT-LM. Run them from the checkout, with the [convert] and [dev] extras."""
