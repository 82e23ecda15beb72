"""One engine in a process of its own, so that its memory and load time are its own. It speaks JSON lines.

Only the standard library is imported before the engine.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self


class Worker:
    """The parent's end."""

    def __init__(self, kind: str, bundle: Path, python: Path | str, **settings: Any) -> None:
        command = [str(python), "-m", "benchmarks.worker", kind, str(bundle), json.dumps(settings)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.start_up = self._receive()

    def ask(self, **request: Any) -> dict[str, float]:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def _receive(self) -> dict[str, float]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"A worker ended with status {self._process.wait()}.")
        return json.loads(line)


class _Ours:
    def __init__(self) -> None:
        import litert_executor

        self._load = litert_executor.load

    def load(self, bundle: str, threads: int, context: int) -> None:
        self._model = self._load(bundle, threads=threads)

    def generate(self, text: str, max_tokens: int, temperature: float = 0.0, **request: Any) -> dict[str, float]:
        options = {"drafter": request.get("drafter", "auto"), "ignore_eos": not request["stop_tokens"]}
        start = time.perf_counter()
        result = self._model.generate(text, raw=True, max_tokens=max_tokens, temperature=temperature, seed=0, **options)
        seconds, stats = time.perf_counter() - start, result.stats
        return {
            "prompt_tokens": len(result.prompt_tokens),
            "prefill_seconds": seconds - stats.decode_seconds,
            "seconds": seconds,
            "decode_tokens": stats.decode_tokens,
            "decode_seconds": stats.decode_seconds,
            "first_token": [*result.tokens, -1][0],
            "passes": stats.decode_passes,
            "graph_seconds": stats.graph_seconds,
        }


class _LiteRtLm:
    def __init__(self) -> None:
        import litert_lm

        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        self._api = litert_lm

    def load(self, bundle: str, threads: int, context: int) -> None:
        backend = self._api.Backend.CPU(thread_count=threads)
        self._engine = self._api.Engine(bundle, backend=backend, max_num_tokens=context, enable_benchmark=True)

    def generate(self, text: str, max_tokens: int, temperature: float = 0.0, **request: Any) -> dict[str, float]:
        if (start_token := self._engine.bos_token_id) is not None:  # LiteRT-LM adds it by itself
            text = text.removeprefix(self._engine.detokenize([start_token]))
        # LiteRT-LM sorts the tokens that it samples from, so the whole vocabulary would slow it down.
        sampling = {"top_k": 40, "top_p": 1.0, "temperature": temperature, "seed": 0} if temperature else {"top_k": 1}
        sampler = self._api.SamplerConfig(**sampling)
        settings = {"apply_prompt_template": False, "max_output_tokens": max_tokens, "sampler_config": sampler}
        with self._engine.create_session(**settings) as session:
            start = time.perf_counter()
            session.run_prefill([text])
            prefill_seconds = time.perf_counter() - start
            session.run_decode()
            seconds, counts = time.perf_counter() - start, session.get_benchmark_info()
        return {
            "prompt_tokens": counts.last_prefill_token_count,
            "prefill_seconds": prefill_seconds,
            "seconds": seconds,
            "decode_tokens": counts.last_decode_token_count,
            "decode_seconds": counts.last_decode_token_count / counts.last_decode_tokens_per_second,
        }


def _peak_bytes() -> int:
    """On Linux, getrusage would count the parent's memory at the fork."""
    if sys.platform == "linux":
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _engine(kind: str) -> Any:
    if kind == "llama.cpp":
        from benchmarks.llama_peer import LlamaPeer

        return LlamaPeer()
    if kind == "OpenVINO":
        from benchmarks.openvino_peer import OpenVinoPeer

        return OpenVinoPeer()
    return _Ours() if kind == "ours" else _LiteRtLm()


def main(kind: str, bundle: str, settings: str) -> None:
    engine = _engine(kind)
    start = time.perf_counter()
    engine.load(bundle, **json.loads(settings))
    print(
        json.dumps({"load_seconds": time.perf_counter() - start, "features": getattr(engine, "features", "")}),
        flush=True,
    )
    for line in sys.stdin:
        print(json.dumps(engine.generate(**json.loads(line)) | {"peak_bytes": _peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
