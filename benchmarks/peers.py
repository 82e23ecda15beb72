"""The other engines, as they run inside a worker. Each imports its own library, and nothing of `litert_executor`.

Every `generate` decodes greedily. It reports the tokens after each answer's first as `decode_tokens`.
"""

import ctypes
import hashlib
import importlib.metadata
import logging
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.worker import Figures, Request

_WARM_UP = Request(tokens=list(range(100, 116)), text="Name three rivers.", answer_length=4)
_LLAMA_BATCH = 2048  # llama.cpp's default


class _Row(NamedTuple):
    """One token of a call of `llama_decode`."""

    token: int
    position: int
    sequence: int
    needs_logits: bool


class LlamaCpp:
    """llama.cpp through its C API. `Llama.generate` would add Python's copies to every token."""

    def __init__(
        self,
        file: str,
        threads: int,
        context: int,
        flash_attention: bool,
        sequences: int = 1,
        lookup: Sequence[int] = (),
        projector: str = "",
    ) -> None:
        """`context` is for each sequence. `lookup` is the length of a match and the most drafts, if it may draft.

        `projector` is the file of a vision encoder.
        """
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if "SSE3 = 1" in features and "AVX = 1" not in features:
            raise RuntimeError("This llama.cpp is built without AVX, which makes it an unfair peer. Build it natively.")
        self.version = f"from llama-cpp-python {llama_cpp.__version__}"
        self._api = llama_cpp
        self._file = file
        self._lookup = lookup
        self._projector = projector
        self._tokens: list[int] = []  # of `decode_further`. All but the last are cached.
        self._parameters = llama_cpp.llama_context_default_params()
        self._parameters.n_ctx = context * sequences
        self._parameters.n_seq_max = sequences
        self._parameters.n_threads = threads
        self._parameters.n_threads_batch = threads
        self._parameters.flash_attn_type = int(flash_attention)

    def load(self) -> None:
        api = self._api
        model = api.llama_model_load_from_file(self._file.encode(), api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {self._file}.")
        self._context = api.llama_init_from_model(model, self._parameters)
        self._kv_cache = api.llama_get_memory(self._context)
        self._vocabulary_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(_LLAMA_BATCH, 0, 1)
        if self._projector:
            from llama_cpp import mtmd_cpp

            parameters = mtmd_cpp.mtmd_context_params_default()
            parameters.n_threads = self._parameters.n_threads
            parameters.flash_attn_type = self._parameters.flash_attn_type
            parameters.print_timings = False
            self._encoder = mtmd_cpp.mtmd_init_from_file(self._projector.encode(), model, parameters)

    def warm_up(self) -> None:
        self.generate([_WARM_UP])

    def generate(self, requests: Sequence[Request]) -> Figures:
        """Several requests are one batch. A lone one is decoded with prompt lookup too, and the faster way counts."""
        start = time.perf_counter()
        logits = self._prefill([request["tokens"] for request in requests])
        first_tokens = [int(row.argmax()) for row in logits]
        prefilled = time.perf_counter()
        self._decode_together(requests, first_tokens)
        decode_seconds = time.perf_counter() - prefilled

        if self._lookup and len(requests) == 1:
            lookup_start = time.perf_counter()
            self._decode_with_lookup(requests[0], first_tokens[0])
            decode_seconds = min(decode_seconds, time.perf_counter() - lookup_start)
        return _figures(requests, prefilled - start, decode_seconds) | {"first_tokens": first_tokens}

    def answer_about(self, image: str, questions: Sequence[str], max_tokens: int) -> Figures:
        """Answers the first question about an image, in SmolVLM's template."""
        from llama_cpp import mtmd_cpp as mtmd
        from PIL import Image

        self._api.llama_memory_clear(self._kv_cache, False)
        start = time.perf_counter()
        pixels = np.array(Image.open(image).convert("RGB"))
        bitmap = mtmd.mtmd_bitmap_init(*pixels.shape[1::-1], pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        prompt = b"<|im_start|>User:%b%b<end_of_utterance>\nAssistant:" % (
            mtmd.mtmd_default_marker(),
            questions[0].encode(),
        )
        text = mtmd.mtmd_input_text(prompt, len(prompt), False, True)
        chunks = mtmd.mtmd_input_chunks_init()
        length = self._api.llama_pos()
        status = mtmd.mtmd_tokenize(self._encoder, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        arguments = (self._encoder, self._context, chunks, 0, 0, _LLAMA_BATCH, True, ctypes.byref(length))
        if status or mtmd.mtmd_helper_eval_chunks(*arguments):
            raise RuntimeError(f"llama.cpp cannot read {image}.")
        logits = np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary_size,))
        request = Request(tokens=[0] * length.value, text="", answer_length=max_tokens)
        prefilled = time.perf_counter()
        self._decode_together([request], [int(logits.argmax())])
        return _figures([request], prefilled - start, time.perf_counter() - prefilled) | {"images": 1}

    def decode_further(self, prompt: list[int], steps: int) -> Figures:
        """Goes on from the last call. The first call reads the prompt, untimed."""
        if not self._tokens:
            self._restore_or_prefill(prompt[:-1])
            self._tokens = list(prompt)
        start = time.perf_counter()
        for _ in range(steps):
            (logits,) = self._forward([_Row(self._tokens[-1], len(self._tokens) - 1, 0, True)])
            self._tokens.append(int(logits.argmax()))
        return {"decode_tokens": steps, "decode_seconds": time.perf_counter() - start}

    def _restore_or_prefill(self, tokens: list[int]) -> None:
        """A long prompt takes minutes, so the state after it is kept beside the model."""
        model = Path(self._file)
        key = repr((self.version, model.stat().st_mtime, self._parameters.flash_attn_type, tokens))
        path = model.with_suffix(f".{hashlib.sha256(key.encode()).hexdigest()[:16]}.state")
        ids = (self._api.llama_token * len(tokens))(*tokens)
        if not path.exists():
            self._prefill([tokens])
            partial = path.with_suffix(".partial")
            if not self._api.llama_state_save_file(self._context, bytes(partial), ids, len(ids)):
                raise RuntimeError(f"llama.cpp cannot write {partial}.")
            partial.rename(path)
        count = ctypes.c_size_t()
        if not self._api.llama_state_load_file(self._context, bytes(path), ids, len(ids), ctypes.byref(count)):
            raise RuntimeError(f"llama.cpp cannot read {path}. Delete it.")

    def answer_logits(self, prompt: list[int], answer: list[int]) -> NDArray[np.float32]:
        """The logits from which each token of the answer is drawn: [answer tokens, vocabulary]."""
        first = self._prefill([prompt])
        rows = [_Row(token, position, 0, True) for position, token in enumerate(answer[:-1], start=len(prompt))]
        return np.stack(first + self._forward(rows))

    def _prefill(self, prompts: Sequence[list[int]]) -> list[NDArray[np.float32]]:
        self._api.llama_memory_clear(self._kv_cache, False)
        rows = [
            _Row(token, position, sequence, needs_logits=position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        return self._forward(rows)

    def _decode_together(self, requests: Sequence[Request], first_tokens: Sequence[int]) -> None:
        last_tokens = list(first_tokens)
        for step in range(max(request["answer_length"] for request in requests) - 1):
            rows = [
                _Row(last_tokens[sequence], len(request["tokens"]) + step, sequence, True)
                for sequence, request in enumerate(requests)
                if step + 1 < request["answer_length"]
            ]
            for row, logits in zip(rows, self._forward(rows), strict=True):
                last_tokens[row.sequence] = int(logits.argmax())

    def _decode_with_lookup(self, request: Request, first_token: int) -> None:
        match_length, most_drafts = self._lookup
        tokens = [*request["tokens"], first_token]
        end = len(request["tokens"]) + request["answer_length"]
        while len(tokens) < end:
            cached = len(tokens) - 1
            self._api.llama_memory_seq_rm(self._kv_cache, 0, cached, -1)
            drafts = look_up(tokens, match_length, min(most_drafts, end - len(tokens) - 1))
            rows = [_Row(token, cached + index, 0, True) for index, token in enumerate([tokens[-1], *drafts])]
            for logits, draft in zip(self._forward(rows), [*drafts, None], strict=True):
                tokens.append(int(logits.argmax()))
                if tokens[-1] != draft:
                    break

    def _forward(self, rows: Sequence[_Row]) -> list[NDArray[np.float32]]:
        """The logits of the rows that need them."""
        batch = self._batch
        logits = []
        for begin in range(0, len(rows), _LLAMA_BATCH):
            chunk = rows[begin : begin + _LLAMA_BATCH]
            batch.n_tokens = len(chunk)
            for index, row in enumerate(chunk):
                batch.token[index] = row.token
                batch.pos[index] = row.position
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = row.sequence
                batch.logits[index] = row.needs_logits
            status = self._api.llama_decode(self._context, batch)
            if status:
                raise RuntimeError(f"llama_decode returned {status}.")
            for index, row in enumerate(chunk):
                if row.needs_logits:
                    pointer = self._api.llama_get_logits_ith(self._context, index)
                    logits.append(np.ctypeslib.as_array(pointer, (self._vocabulary_size,)).copy())
        return logits


def look_up(tokens: Sequence[int], match_length: int, count: int) -> list[int]:
    """Prompt lookup: up to `count` tokens that followed the latest earlier occurrence of the text's end."""
    windows = np.lib.stride_tricks.sliding_window_view(np.array(tokens), match_length)
    matches = np.flatnonzero((windows[:-1] == windows[-1]).all(axis=1))
    if not len(matches):
        return []
    begin = matches[-1] + match_length
    return list(tokens[begin : begin + count])


class IkLlamaCpp:
    """ik_llama.cpp through its `llama-batched-bench`, which loads the model, warms up and times itself.

    That program takes lengths and no text, so a batch runs at its mean lengths, and nothing is drafted or sampled.
    """

    def __init__(self, file: str, threads: int, context: int, program: str) -> None:
        self._context = context
        self._command = [program, "--model", file, "--threads", str(threads)]
        self._command += ["--run-time-repack", "--merge-qkv", "--flash-attn", "on"]
        self.version = self._output([program, "--version"]).splitlines()[0].replace("version:", "build")

    def load(self) -> None:
        """Each run of the program loads the model for itself."""

    def warm_up(self) -> None:
        """Each run of the program warms up by itself."""

    def generate(self, requests: Sequence[Request]) -> Figures:
        prompt_length = statistics.mean(len(request["tokens"]) for request in requests)
        steps = statistics.mean(request["answer_length"] - 1 for request in requests)
        sizes = {"-c": self._context * len(requests), "-npp": prompt_length, "-ntg": steps, "-npl": len(requests)}
        command = list(self._command)
        for flag, size in sizes.items():
            command += [flag, str(max(round(size), 1))]
        output = self._output(command)
        table = [line.strip("|").split("|") for line in output.splitlines() if line.startswith("|")]
        if len(table) != 3:  # its headings, a rule, and one result
            raise RuntimeError(f"llama-batched-bench gave no result:\n{output[-2000:]}")

        result = {heading.strip(): float(cell) for heading, cell in zip(table[0], table[2], strict=True)}
        # The mean lengths were rounded, so its times are scaled to the true ones.
        prefill_seconds = result["T_PP s"] * prompt_length / result["PP"]
        decode_seconds = result["T_TG s"] * steps / result["TG"]
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return _figures(requests, prefill_seconds, decode_seconds) | {"peak_bytes": peak_bytes}

    @staticmethod
    def _output(command: Sequence[str]) -> str:
        with tempfile.TemporaryDirectory() as folder:  # it leaves a log where it runs
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder)
        return done.stdout.decode(errors="replace")


class LiteRtLm:
    """LiteRT-LM's CPU back end."""

    def __init__(self, file: str, threads: int, context: int) -> None:
        import litert_lm

        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        self.version = importlib.metadata.version("litert-lm-api")
        self._api = litert_lm
        self._file = file
        self._settings = {"backend": litert_lm.Backend.CPU(thread_count=threads), "max_num_tokens": context}

    def load(self) -> None:
        self._engine = self._api.Engine(self._file, enable_benchmark=True, **self._settings)

    def warm_up(self) -> None:
        self.generate([_WARM_UP])

    def generate(self, requests: Sequence[Request]) -> Figures:
        (request,) = requests
        text = request["text"]
        start_token = self._engine.bos_token_id
        if start_token is not None:  # LiteRT-LM adds it by itself
            text = text.removeprefix(self._engine.detokenize([start_token]))
        with self._engine.create_session(
            apply_prompt_template=False,
            max_output_tokens=request["answer_length"],
            sampler_config=self._api.SamplerConfig(top_k=1),
        ) as session:
            start = time.perf_counter()
            session.run_prefill([text])
            prefill_seconds = time.perf_counter() - start
            session.run_decode()
            counts = session.get_benchmark_info()
        # It cannot be made to pass a stop token, so its rate is applied to the length of our answer.
        decode_seconds = (request["answer_length"] - 1) / counts.last_decode_tokens_per_second
        return _figures(requests, prefill_seconds, decode_seconds) | {"prompt_tokens": counts.last_prefill_token_count}


class OpenVino:
    """OpenVINO GenAI."""

    def __init__(self, file: str, threads: int, lookup: Sequence[int] = (), **properties: Any) -> None:
        """`lookup` is the longest match that its prompt lookup tries and the most drafts, if it is to draft."""
        import openvino_genai

        self.version = openvino_genai.__version__
        self._api = openvino_genai
        self._file = file
        self._lookup = lookup
        self._properties = properties | {"INFERENCE_NUM_THREADS": threads}
        if lookup:
            self._properties["prompt_lookup"] = True

    def load(self) -> None:
        self._pipeline = self._api.LLMPipeline(self._file, "CPU", **self._properties)

    def warm_up(self) -> None:
        self.generate([_WARM_UP])

    def generate(self, requests: Sequence[Request]) -> Figures:
        import openvino

        (request,) = requests
        config = self._api.GenerationConfig(max_new_tokens=request["answer_length"], ignore_eos=True)
        if self._lookup:
            config.max_ngram_size, config.num_assistant_tokens = self._lookup
        ids = np.array([request["tokens"]], np.int64)
        inputs = self._api.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        start = time.perf_counter()
        result = self._pipeline.generate(inputs, config)
        seconds = time.perf_counter() - start
        prefill_seconds = result.perf_metrics.get_ttft().mean / 1e3
        return _figures(requests, prefill_seconds, seconds - prefill_seconds) | {"first_tokens": result.tokens[0][:1]}


def _figures(requests: Sequence[Request], prefill_seconds: float, decode_seconds: float) -> Figures:
    return {
        "prompt_tokens": sum(len(request["tokens"]) for request in requests),
        "answer_tokens": sum(request["answer_length"] for request in requests),
        "decode_tokens": sum(request["answer_length"] - 1 for request in requests),
        "prefill_seconds": prefill_seconds,
        "decode_seconds": decode_seconds,
        "seconds": prefill_seconds + decode_seconds,
    }
