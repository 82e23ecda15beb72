"""Qualcomm's compiler and its Hexagon emulator. Both are installed apart from us, under their own licence."""
