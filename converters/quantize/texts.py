"""The text that a conversion calibrates on, and the one that it is checked and measured on.

exchanges.jsonl is model-written. Its last line is the held-out one.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.checkpoint.checkpoint import Checkpoint
from litert_executor.bundle.options import IN_FOUR_BITS

HELD_OUT_TOKENS = 192
MOST_TOKENS = 16_384  # of a user's prompts
_LONGEST = 768  # tokens of one text
_TOGETHER = 4  # exchanges in a conversation, so that a long system prompt does not crowd them out
_FOR_SMOOTHING = 2  # conversations; only 4 bits gain from more


def built_in_texts(checkpoint: Checkpoint, quantize: str) -> list[list[int]]:
    exchanges = _exchanges()[:-1]
    groups = [exchanges[begin : begin + _TOGETHER] for begin in range(0, len(exchanges), _TOGETHER)]
    return [
        _tokens(checkpoint, group)[:_LONGEST]
        for group in groups[: None if quantize in IN_FOUR_BITS else _FOR_SMOOTHING]
    ]


def prompt_texts(checkpoint: Checkpoint, prompts: Sequence[str]) -> Iterator[list[int]]:
    """Calibration texts from the user's prompts, as many as fit in `MOST_TOKENS`."""
    room = MOST_TOKENS
    for prompt in prompts:
        if (room := room - len(tokens := _tokens(checkpoint, [[prompt[: 16 * _LONGEST]]])[:_LONGEST])) < 0:
            return
        yield tokens


def held_out_text(checkpoint: Checkpoint) -> list[int]:
    """A long system prompt loses its middle."""
    tokens = _tokens(checkpoint, _exchanges()[-1:])
    count = min(len(tokens), HELD_OUT_TOKENS, checkpoint.context)
    return tokens[:4] + tokens[len(tokens) - count + 4 :]


def _exchanges() -> list[list[str]]:
    return [json.loads(line) for line in Path(__file__).with_name("exchanges.jsonl").read_bytes().splitlines()]


def _tokens(checkpoint: Checkpoint, exchanges: Sequence[Sequence[str]]) -> list[int]:
    """Tokenizes calibration texts. Each exchange is a prompt and, if it has one, a reply."""
    turns = [turn for exchange in exchanges for turn in zip(("user", "assistant"), exchange, strict=False)]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = checkpoint.text.rendered(messages, opens_reply=turns[-1][0] == "user")
    plain = "\n\n".join(content for _, content in turns)
    tokens = checkpoint.text.tokenizer(text or plain, add_special_tokens=not text, verbose=False)["input_ids"]
    return [token for token in tokens if token < checkpoint.spec.vocabulary_size] or [0]
