"""What a session and a conversation share: their options, their cancelling and their figures."""

import copy
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import litert_lm

from litert_executor import checks
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece, Result
from litert_executor.plugin.refusals import PluginError, as_runtime_errors, check_types

_LITERT_LM_SAMPLING = {"top_k": 1, "top_p": 0.95, "temperature": 1.0, "seed": 0}  # for what a config leaves out


class Replies:
    def __init__(
        self, sampler: Any, max_tokens: int | None, speculates: bool, context: int, load_seconds: float
    ) -> None:
        self._options: dict[str, Any] = {"drafter": "auto" if speculates else "none"}
        self._max_tokens, self._context, self._load_seconds = max_tokens, context, load_seconds
        check_types(sampler_config=(sampler, litert_lm.SamplerConfig))
        if sampler is not None:
            given = {name: value for name, value in dataclasses.asdict(sampler).items() if value is not None}
            if (sampling := _LITERT_LM_SAMPLING | given)["top_k"] != 1 and sampling["temperature"]:
                self._options |= sampling
        self._cancel = threading.Event()
        self.last: Result | None = None
        self.prefilled: Result | None = None  # a session prefills in a call of its own
        GenerateOptions.of(self.options(0))

    def options(self, prompt_length: int, max_tokens: int | None = None) -> dict[str, Any]:
        """The options of the next reply. As in LiteRT-LM, only the context limits a reply by default."""
        if (room := self._context - prompt_length) < 1:
            raise PluginError(
                f"Max number of tokens reached: the prompt has {prompt_length:,}, and the context holds "
                f"{self._context:,}. Start anew, or raise max_num_tokens."
            )
        wanted = next(limit for limit in (max_tokens, self._max_tokens, room) if limit is not None)
        return self._options | {
            "max_tokens": min(checks.whole_number("max_output_tokens", wanted, 1), room),
            "cancel": self._cancel,
        }

    def clone(self) -> Self:
        """The same options and figures. Cancelling one does not reach the other."""
        twin = copy.copy(self)
        twin.begin()
        return twin

    def begin(self) -> None:
        """Starts a new exchange. An earlier `cancel` does not reach the replies from now on."""
        self._cancel = threading.Event()

    def cancel(self) -> None:
        self._cancel.set()

    @property
    def is_cancelled(self) -> bool:
        return self._cancel.is_set()

    def followed(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        with as_runtime_errors():
            for piece in pieces:
                self.last = piece.result
                yield piece

    def benchmark_info(self) -> Any:
        prefill, decode = self.prefilled or self.last, self.last
        count = len(prefill.prompt_tokens) - prefill.stats.reused_tokens if prefill else 0
        return litert_lm.BenchmarkInfo(
            init_time_in_second=self._load_seconds,
            time_to_first_token_in_second=prefill.stats.prefill_seconds if prefill else 0.0,
            last_prefill_token_count=count,
            last_prefill_tokens_per_second=count / prefill.stats.prefill_seconds if prefill else 0.0,
            last_decode_token_count=len(decode.tokens) if decode else 0,
            last_decode_tokens_per_second=decode.stats.tokens_per_second if decode else 0.0,
        )
