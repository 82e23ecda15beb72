"""The float model's own greedy answers, and our logits for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import litert_executor as lx
from litert_executor.executor.executor import Executor

Logits = NDArray[np.float32]  # [answer tokens, vocabulary]
_ANSWER_TOKENS, _AT_ONCE = 64, 12


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logits: Logits


def float_answers(name: str, texts: Sequence[str]) -> list[Answer]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"max_new_tokens": _ANSWER_TOKENS, "do_sample": False, "use_cache": True, "output_logits": True}
    chats, answers = [[{"role": "user", "content": text}] for text in sorted(texts, key=len)], []
    for begin in range(0, len(chats), _AT_ONCE):
        batch = tokenizer.apply_chat_template(
            chats[begin : begin + _AT_ONCE], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        made, length = model.generate(**batch, **options, return_dict_in_generate=True), batch["input_ids"].shape[1]
        for row, mask, logits in zip(made.sequences, batch["attention_mask"], torch.stack(made.logits, 1), strict=True):
            tokens = row[length:].tolist()
            count = min([*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1, len(tokens))
            answers.append(Answer(row[:length][mask.bool()].tolist(), tokens[:count], logits[:count].numpy()))
    return answers


def our_logits(executor: Executor, answer: Answer, width: int) -> Logits:
    executor.truncate(0)
    rows = [executor.prefill(answer.prompt)[None]]
    for begin in range(0, len(answer.tokens) - 1, width):
        tree = lx.DraftTree.chain(answer.tokens[:-1][begin : begin + width])
        rows.append(executor.verify(tree, width).logits)
        executor.commit(range(len(tree)))
    return np.concatenate(rows)
