"""Reads a GGUF file as the transformers checkpoint that llama.cpp made it from."""
