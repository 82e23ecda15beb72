"""Text to tokens and back.

A prompt goes through prompt.py, messages.py, rendering.py and tokenizer.py. A reply comes back through detokenizer.py
and reply_parser.py.
"""
