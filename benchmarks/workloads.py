"""What litert-executor does inside a worker.

All but the timing of plain graphs uses only the public API, so that an earlier release can be the engine.
"""

import concurrent.futures
import itertools
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import litert_executor as lx
from benchmarks.worker import Figures, Request, memory_bytes

_WARM_UP_PROMPTS = ("Rivers of", "One lake in", "The tallest hill", "At the coast")
_LOG_ENTRY = "On day {} the old ferry crossed the river twice, and the pilot wrote down the height of the water."
_TIMED_PASSES = 5
_TREE = lx.DraftTree(tokens=[5, 6, 7, 8], parents=[-1, 0, 0, 2])
_ACCEPTED_ROWS = [0, 2, 3]
_PIECES_BEFORE_CANCEL = 3


class Ours:
    """Each public method but `load` and `warm_up` is a workload, and returns its figures."""

    def __init__(
        self,
        file: str,
        threads: int,
        options: dict[str, Any] | None = None,
        is_batched: bool = False,
        prefix_cache_mb: int = 512,
        has_plain_graphs: bool = False,
    ) -> None:
        """`options` are those of `generate`. With `is_batched`, the requests of a call go to `generate_batch`."""
        self.version = lx.__version__
        self._file = file
        self._threads = threads
        self._prefix_cache_mb = prefix_cache_mb
        self._options = options or {}
        self._is_batched = is_batched
        self._has_plain_graphs = has_plain_graphs
        self._tokens: list[int] = []  # of `decode_further`

    def load(self) -> None:
        self._llm = self._load()

    def _load(self) -> lx.Model:
        return lx.load(self._file, threads=self._threads, prefix_cache_mb=self._prefix_cache_mb)

    def warm_up(self) -> None:
        """A signature's first run is slow. The drafter learns nothing from this."""
        prompts = _WARM_UP_PROMPTS if self._is_batched else _WARM_UP_PROMPTS[:1]
        self._answer(prompts, raw=True, max_tokens=12, isolated=True)

    def generate(self, requests: Sequence[Request]) -> Figures:
        max_tokens = max(request["answer_length"] for request in requests)
        return self.answer([request["tokens"] for request in requests], max_tokens)

    def answer(self, prompts: Sequence[Any], max_tokens: int) -> Figures:
        start = time.perf_counter()
        results = self._answer(prompts, max_tokens=max_tokens)
        seconds = time.perf_counter() - start
        stats = [result.stats for result in results]
        figures = {
            "prompt_tokens": sum(len(result.prompt_tokens) for result in results),
            "reused_tokens": sum(one.reused_tokens for one in stats),
            "answer_tokens": sum(1 + one.decode_tokens for one in stats),
            "decode_tokens": sum(one.decode_tokens for one in stats),
            "decode_passes": sum(one.decode_passes for one in stats),
            "seconds": seconds,
            "answers": [result.tokens for result in results],
        }
        if self._is_batched:  # its requests overlap, so their times do not add up
            return figures
        decode_seconds = sum(one.decode_seconds for one in stats)
        return figures | {"prefill_seconds": seconds - decode_seconds, "decode_seconds": decode_seconds}

    def _answer(self, prompts: Sequence[Any], **options: Any) -> list[lx.Result]:
        options = self._options | options
        if self._is_batched:
            return self._llm.generate_batch(prompts, **options)
        return [self._llm.generate(prompt, **options) for prompt in prompts]

    def answer_about(self, image: str, questions: Sequence[str], max_tokens: int) -> Figures:
        """Answers one question about an image, and starts on a second."""
        first, second = (
            [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
            for text in questions
        )
        figures = self.answer([first], max_tokens)
        del figures["answers"]
        encoder = self._llm.executor.runner.image_encoder
        tiles = encoder.tiles_encoded
        again = self.answer([second], 1)
        return figures | {
            "images": 1,
            "second_seconds": again["seconds"],
            "second_tiles": encoder.tiles_encoded - tiles,
            "second_tokens": again["prompt_tokens"] - again["reused_tokens"],
        }

    def decode_further(self, prompt: list[int], steps: int) -> Figures:
        """Goes on from the last call, since a recurrent state cannot be cut back. The first call reads the prompt."""
        (result,) = self._answer([self._tokens or prompt], max_tokens=1 + steps)
        stats = result.stats
        if stats.reused_tokens < len(self._tokens) - 1:
            raise RuntimeError(
                f"A turn reused only {stats.reused_tokens:,} of the last one's {len(self._tokens):,} tokens."
            )
        self._tokens = [*result.prompt_tokens, *result.tokens]
        return {"decode_tokens": stats.decode_tokens, "decode_seconds": stats.decode_seconds}

    def time_trees(self, count: int) -> Figures:
        """The seconds of a pass with its commit, after what is cached: of one row, and of a tree of four."""
        executor = self._llm.executor
        one_row = lx.DraftTree.chain([5])

        def step(tree: lx.DraftTree, accepted_rows: list[int]) -> None:
            executor.verify(tree)
            executor.commit(accepted_rows)

        def median_seconds(tree: lx.DraftTree, accepted_rows: list[int]) -> float:
            # A pass may finish the commit before it, so the first of a kind does not count.
            step(tree, accepted_rows)
            return statistics.median(_seconds_of(step, tree, accepted_rows) for _ in range(_TIMED_PASSES))

        pairs = [(median_seconds(one_row, [0]), median_seconds(_TREE, _ACCEPTED_ROWS)) for _ in range(count)]
        row_seconds, tree_seconds = map(statistics.median, zip(*pairs, strict=True))
        return {"row_seconds": row_seconds, "tree_seconds": tree_seconds}

    def time_bandwidth(self) -> Figures:
        """The tokens a second of plain decoding, and then the most bytes a second that as many threads can read.

        They are measured side by side because a virtual machine's bandwidth changes as its cores are moved.
        """
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "bandwidth")
            source = Path(__file__).with_name("bandwidth.c")
            subprocess.run(["cc", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
            result = self._llm.generate(_WARM_UP_PROMPTS[0], raw=True, max_tokens=24, drafter="none", ignore_eos=True)
            printed = subprocess.run([program, str(self._threads)], check=True, capture_output=True).stdout
        return {"speed": result.stats.tokens_per_second, "bandwidth": float(printed), "turns": 1}

    def pause_stream(self, long_prompt: list[int]) -> Figures:
        """The longest time between two pieces of a stream, while another thread's prompt is prefilled."""
        stream = self._llm.stream("Tell a long story about a lighthouse keeper.", ignore_eos=True)
        for _ in range(4):  # until it is decoding
            next(stream)
        times = [time.perf_counter()]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            other = pool.submit(self._llm.generate, long_prompt, max_tokens=1)
            for _ in stream:
                times.append(time.perf_counter())
                if other.done():
                    break
            stream.close()
        return {
            "prompt_tokens": len(other.result().prompt_tokens),
            "seconds": times[-1] - times[0],
            "pause_seconds": max(after - before for before, after in itertools.pairwise(times)),
        }

    def mix_requests(self, prompts: Sequence[list[int]], max_tokens: int) -> Figures:
        """Runs seeded, constrained and cancelled requests at once and then alone, and counts the equal answers."""
        kinds: list[dict[str, Any]] = [{"temperature": 0.8, "seed": 1}, {"regex": "[A-Z][a-z ,]+[.]"}, {"cancel": None}]
        calls = list(zip(prompts, itertools.cycle(kinds)))

        def answer_beside_others(prompt: list[int], options: dict[str, Any]) -> lx.Result:
            cancel = threading.Event()
            cancellable: dict[str, Any] = options | {"cancel": cancel}
            pieces = self._llm.stream(prompt, max_tokens=max_tokens, **cancellable)
            for count, piece in enumerate(pieces, start=1):
                if piece.result:
                    return piece.result
                if "cancel" in options and count == _PIECES_BEFORE_CANCEL:
                    cancel.set()
            raise AssertionError("A stream ended without a result.")

        with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
            futures = [pool.submit(answer_beside_others, *call) for call in calls]
        counts = {"requests": len(calls), "equal": 0, "cancelled": 0}
        with self._load() as fresh:  # it has none of the KV caches that the shared passes wrote
            for (prompt, options), future in zip(calls, futures, strict=True):
                together = future.result()
                alone = fresh.generate(prompt, max_tokens=max_tokens, **options).tokens
                if together.finish_reason == "cancelled":
                    counts["cancelled"] += 1
                    alone = alone[: len(together.tokens)]
                counts["equal"] += together.tokens == alone
        return counts

    def time_passes(self, cached_tokens: int) -> Figures:
        """The median seconds of a pass of each width."""
        executor = self._llm.executor
        if self._has_plain_graphs:
            from ai_edge_litert.environment import Environment

            from litert_executor.executor.npu_executor import PlainExecutor

            environment = Environment.create()
            executor = PlainExecutor(environment, lx.Bundle.open(self._file), threads=self._threads)
        executor.truncate(0)
        executor.prefill([5] * cached_tokens)
        seconds: dict[int, list[float]] = {width: [] for width in executor.widths}
        for _, width in itertools.product(range(_TIMED_PASSES), executor.widths):
            tree = lx.DraftTree.chain([5] * width)
            seconds[width].append(_seconds_of(executor.verify, tree, width))
        return {str(width): statistics.median(times) for width, times in seconds.items()}

    def time_turns(self, history_tokens: int) -> Figures:
        """The seconds from `send` to the first token, in a conversation with a long history."""
        messages: list[dict[str, str]] = []
        while not messages or len(self._llm.tokenize(messages)) < history_tokens:
            messages.append({"role": "user", "content": _LOG_ENTRY.format(len(messages))})
            messages.append({"role": "assistant", "content": "That is in the log."})

        def send(chat: lx.Conversation) -> None:
            chat.send("And what did the pilot do then?", max_tokens=1)

        chat = self._llm.conversation(messages=messages)
        figures = {"cold_seconds": _seconds_of(send, chat), "next_seconds": _seconds_of(send, chat)}
        self._llm.conversation("Be brief.").send("Hello.", max_tokens=8)
        figures["switched_seconds"] = _seconds_of(send, chat)
        with tempfile.TemporaryDirectory() as folder, self._load() as fresh:
            saved = Path(folder, "saved.chat")
            chat.save(saved)
            figures["restored_seconds"] = _seconds_of(lambda: send(fresh.restore(saved)))
        return figures

    def hold_conversations(self, count: int) -> Figures:
        """The memory that many open conversations of two turns add. Mapped files, such as the weights, do not count."""
        self._llm.conversation().send(_LOG_ENTRY * 4, max_tokens=8)  # what any use takes
        before = memory_bytes("RssAnon")
        most = before
        chats = [self._llm.conversation(f"You keep log {number}.") for number in range(count)]
        for turn in (_LOG_ENTRY, "And on day {}?"):
            for number, chat in enumerate(chats):
                chat.send(turn.format(number), max_tokens=4)
                most = max(most, memory_bytes("RssAnon"))
        for chat in chats:
            chat.close()
        return {"added_bytes": most - before, "left_bytes": memory_bytes("RssAnon") - before}


def _seconds_of(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
