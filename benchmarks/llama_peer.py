"""llama.cpp as a peer, through its C API. `Llama.generate` would add Python's own copies to every token."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

_BATCH = 512
_LONGEST_MATCH = 3


class LlamaPeer:
    def load(self, bundle: str, threads: int, context: int, flash_attention: bool) -> None:
        self._llama = llama_cpp.Llama(
            bundle, n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
        )
        self.features = llama_cpp.llama_print_system_info().decode()
        if "AVX = 1" not in self.features and "SSE3 = 1" in self.features:
            raise RuntimeError("This llama.cpp is built without AVX, which makes it an unfair peer. Build it natively.")
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._prompt: list[int] = []

    def generate(
        self,
        tokens: list[int],
        stop_tokens: list[int],
        max_tokens: int,
        temperature: float,
        text: str,
        lookup: Sequence[int] = (1, 0),
    ) -> dict[str, Any]:
        """`lookup` is the shortest match that its prompt lookup follows, and the most drafts."""
        cached, start = _shared_length(self._prompt, tokens[:-1]), time.perf_counter()
        for begin in range(cached, len(tokens), _BATCH):
            chunk = tokens[begin : begin + _BATCH]
            self._run(chunk, begin, first_scored=len(chunk) - 1)
        self._prompt = tokens
        sampler = _sampler(temperature) if temperature else None
        ids = np.zeros(len(tokens) + max_tokens, np.intc)
        ids[: len(tokens)], ids[len(tokens)] = tokens, self._draw(sampler, -1)
        prefill_seconds = time.perf_counter() - start
        length, passes, start = len(tokens) + 1, 0, time.perf_counter()

        while length < len(tokens) + max_tokens and ids[length - 1] not in stop_tokens:
            drafts = _looked_up(ids[:length], lookup[0], min(lookup[1], len(ids) - length - 1))
            self._run([int(ids[length - 1]), *drafts], length - 1, first_scored=0)
            passes += 1
            for row, draft in enumerate([*drafts, None]):
                ids[length] = token = self._draw(sampler, row)
                length += 1
                if token != draft or token in stop_tokens:
                    break
        seconds = time.perf_counter() - start
        if sampler:
            llama_cpp.llama_sampler_free(sampler)
        return {
            "prompt_tokens": len(tokens),
            "prefill_seconds": prefill_seconds,
            "first_token": int(ids[len(tokens)]),
            "decode_tokens": length - len(tokens) - 1,
            "decode_seconds": seconds,
            "passes": passes,
        }

    def logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Any:
        """Those that come before each token of the answer."""
        self._prompt, known = [], prompt[:-1]
        for begin in range(0, len(known), _BATCH):
            self._run(known[begin : begin + _BATCH], begin, first_scored=_BATCH)
        self._run([prompt[-1], *answer[:-1]], len(known), first_scored=0)
        return np.stack([self._row(row).copy() for row in range(len(answer))])

    def _row(self, row: int) -> Any:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, row), (self._llama.n_vocab(),))

    def _run(self, tokens: Sequence[int], position: int, first_scored: int) -> None:
        context, batch = self._llama.ctx, self._batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, position, -1)
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position + row, row >= first_scored
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")

    def _draw(self, sampler: Any, row: int) -> int:
        if sampler:
            return llama_cpp.llama_sampler_sample(sampler, self._llama.ctx, row)
        return int(self._row(row).argmax())


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """As ours, which this process must not import: its memory is being measured."""
    return sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, first, second)))


def _looked_up(ids: Any, shortest: int, count: int) -> list[int]:
    """llama-cpp-python follows a match of even one token, which seldom pays on a CPU. We let it be more choosy."""
    if not count or not len(found := LlamaPromptLookupDecoding.find_candidate_pred_tokens(ids, _LONGEST_MATCH, count)):
        return []
    begin = (found.ctypes.data - ids.ctypes.data) // ids.itemsize  # `found` is a slice of `ids`
    return found.tolist() if np.array_equal(ids[max(begin - shortest, 0) : begin], ids[-shortest:]) else []


def _sampler(temperature: float) -> Any:
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(40))  # its default, and faster than all
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(temperature))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(0))
    return chain
