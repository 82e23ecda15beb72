"""The server under 16 clients, a quarter of which drop their connections, beside the library alone. Linux only."""

import concurrent.futures
import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

import litert_executor as lx
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export
from benchmarks.reporting import print_row

_CLIENTS, _ROUNDS, _MAX_TOKENS, _PIECES_BEFORE_A_DROP = 16, 3, 64, 2
_REQUESTS, _SHORT_TOKENS = 2000, 3


def main() -> None:
    arguments = common_arguments(__doc__).parse_args()
    bundle = export(OURS, arguments.model, arguments.folder).bundle
    texts = [prompt.text[:400] for prompt in chosen_prompts(arguments.prompts, arguments.limit)]
    with _server(bundle) as (process, port), lx.load(bundle) as llm:
        seconds, same, whole, tokens = [0.0, 0.0], 0, 0, 0
        for round_ in range(-1, _ROUNDS):  # the first only warms up
            # A number goes first, so that the library finds no more than the template's opening in its cache.
            prompts = [f"{round_ * _CLIENTS + n}. {texts[(round_ * 5 + n * 15) % len(texts)]}" for n in range(_CLIENTS)]
            start, served = time.perf_counter(), _served(port, prompts, _MAX_TOKENS)
            middle, alone = time.perf_counter(), [_alone(llm, text, drops=_drops(n)) for n, text in enumerate(prompts)]
            if round_ >= 0:
                seconds = [seconds[0] + middle - start, seconds[1] + time.perf_counter() - middle]
                results = [(text, one) for text, one in zip(served, alone, strict=True) if one]
                same += sum(text == one.content for text, one in results)
                whole, tokens = whole + len(results), tokens + sum(len(one.tokens) for _, one in results)
        print_row(f"{_CLIENTS} clients, {_ROUNDS} rounds", "", heading=True)
        print_row("Whole answers that equal the library's", f"{same} of {whole}")
        print_row(
            "Their tokens/s, prefill included: server, library", ", ".join(f"{tokens / one:.0f}" for one in seconds)
        )
        print_row("The server's over the library's", f"{seconds[1] / seconds[0]:.2f}×")
        _watch_memory(process, port)


def _watch_memory(process: psutil.Process, port: int) -> None:
    marks = {}
    for done in range(_CLIENTS, _REQUESTS + 1, _CLIENTS):
        _served(port, [str(done + number) for number in range(_CLIENTS)], _SHORT_TOKENS)
        if done % (_REQUESTS // 5) == 0:
            marks[f"{done:,}"] = f"{((size := process.memory_info()).rss - size.shared) / 1e6:.0f}"
    print()
    print_row("After this many requests", *marks, heading=True)
    print_row("The server's MB, without mapped files", *marks.values())


@contextlib.contextmanager
def _server(bundle: Path) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-m", "litert_executor", "serve", str(bundle), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if not (found := re.search(r":(\d+)/v1", line := server.stderr.readline())):
                sys.exit(line)
            yield psutil.Process(server.pid), int(found[1])
        finally:
            server.terminate()


def _drops(client: int) -> bool:
    return client % 4 == 0


def _served(port: int, prompts: list[str], max_tokens: int) -> list[str]:
    """Plain HTTP, since the clients share the cores with the server, and OpenAI's takes far more of them."""

    def ask(client: int) -> str:
        body = {"messages": [{"role": "user", "content": prompts[client]}], "max_tokens": max_tokens}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body | {"temperature": 0, "stream": True}))
            pieces: list[Any] = []
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    pieces.append(json.loads(line[5:])["choices"][0]["delta"].get("content", ""))
                if _drops(client) and len(pieces) > _PIECES_BEFORE_A_DROP:
                    break
        return "".join(pieces)

    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, range(len(prompts))))


def _alone(llm: lx.Model, text: str, *, drops: bool) -> lx.Result | None:
    if not drops:
        return llm.generate(text, max_tokens=_MAX_TOKENS, isolated=True)
    for _ in zip(range(_PIECES_BEFORE_A_DROP), llm.stream(text, max_tokens=_MAX_TOKENS, isolated=True), strict=False):
        pass
    return None


if __name__ == "__main__":
    main()
