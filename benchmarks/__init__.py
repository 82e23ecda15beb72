"""Measurements against LiteRT-LM and llama.cpp. Run them from the checkout, with every extra installed."""
