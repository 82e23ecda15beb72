"""OpenVINO GenAI as a peer. It runs in an environment of its own, so it imports nothing of ours."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


class OpenVinoPeer:
    def load(self, bundle: str, threads: int, context: int, **properties: Any) -> None:
        self._pipeline = genai.LLMPipeline(bundle, "CPU", INFERENCE_NUM_THREADS=threads, **properties)
        self.features = genai.__version__

    def generate(
        self,
        tokens: list[int],
        stop_tokens: list[int],
        max_tokens: int,
        temperature: float,
        text: str,
        lookup: Sequence[int] = (),
    ) -> dict[str, Any]:
        """`lookup` is the longest match that its prompt lookup tries, and the most drafts."""
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=not stop_tokens)
        config.stop_token_ids = set(stop_tokens)
        if temperature:
            config.do_sample, config.temperature, config.top_k = True, temperature, 40
        if lookup:
            config.max_ngram_size, config.num_assistant_tokens = lookup
        ids = np.array([tokens], np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        start = time.perf_counter()
        result = self._pipeline.generate(inputs, config)
        seconds, first = time.perf_counter() - start, result.perf_metrics.get_ttft().mean / 1e3
        return {
            "prompt_tokens": len(tokens),
            "prefill_seconds": first,
            "first_token": [*result.tokens[0], -1][0],
            "decode_tokens": max(len(result.tokens[0]) - 1, 0),
            "decode_seconds": seconds - first,
        }
