"""The text side of a bundle from another exporter: what LiteRT-LM makes of its metadata."""
