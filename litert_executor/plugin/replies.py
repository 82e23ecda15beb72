"""What a session and a conversation have in common: the state of their replies, and the methods that use it."""

import abc
import copy
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import litert_lm

from litert_executor import checks
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece, Result
from litert_executor.plugin.errors import PluginError


class ReplyState:
    """The options of every reply, the event that cancels the current one, and the results of the last."""

    def __init__(self, options: dict[str, Any], max_tokens: int | None, context: int, load_seconds: float) -> None:
        self._options = options
        self._max_tokens = max_tokens
        self._context = context
        self.load_seconds = load_seconds
        self.cancel_event = threading.Event()
        self.last_result: Result | None = None  # None while a reply is unfinished
        self.last_prefill: Result | None = None  # a session prefills in a call of its own
        GenerateOptions.of(self.options(prompt_length=0))  # refuses bad ones now

    def options(self, prompt_length: int, max_tokens: int | None = None) -> dict[str, Any]:
        """The options of the next reply. As in LiteRT-LM, only the context limits a reply by default."""
        room = self._context - prompt_length
        if room < 1:
            raise PluginError(
                f"Max number of tokens reached: the prompt has {prompt_length:,}, and the context holds "
                f"{self._context:,}. Start anew, or raise max_num_tokens."
            )
        limit = next(limit for limit in (max_tokens, self._max_tokens, room) if limit is not None)
        limit = checks.whole_number("max_output_tokens", limit, 1)
        return self._options | {"max_tokens": min(limit, room), "cancel": self.cancel_event}

    def clone(self) -> Self:
        """A copy that is cancelled separately."""
        clone = copy.copy(self)
        clone.renew_cancel_event()
        return clone

    def renew_cancel_event(self) -> None:
        """Call it as an exchange begins, so that an earlier cancel does not reach its replies."""
        self.cancel_event = threading.Event()

    def track(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Passes a reply's pieces on, and keeps its result."""
        for piece in pieces:
            self.last_result = piece.result
            yield piece


class Replier(abc.ABC):
    """The base of a session and of a conversation."""

    _replies: ReplyState

    @abc.abstractmethod
    def close(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        self.close()

    def cancel_process(self) -> None:
        self._replies.cancel_event.set()

    def get_benchmark_info(self) -> Any:
        decode = self._replies.last_result
        prefill = self._replies.last_prefill or decode
        prefill_tokens = len(prefill.prompt_tokens) - prefill.stats.reused_tokens if prefill else 0
        return litert_lm.BenchmarkInfo(
            init_time_in_second=self._replies.load_seconds,
            time_to_first_token_in_second=prefill.stats.prefill_seconds if prefill else 0.0,
            last_prefill_token_count=prefill_tokens,
            last_prefill_tokens_per_second=prefill_tokens / prefill.stats.prefill_seconds if prefill else 0.0,
            last_decode_token_count=len(decode.tokens) if decode else 0,
            last_decode_tokens_per_second=decode.stats.tokens_per_second if decode else 0.0,
        )
