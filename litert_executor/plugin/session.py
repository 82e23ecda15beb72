"""`litert_lm`'s session: raw text in, text out."""

from collections.abc import Iterator, Sequence
from typing import Any

import litert_lm

from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.runner import Runner
from litert_executor.plugin.refusals import PluginError, as_runtime_errors
from litert_executor.plugin.replies import Replies
from litert_executor.text.prompt import check_size, encode_sequel


class Session(litert_lm.AbstractSession):  # type: ignore[misc]
    """Made by `Engine.create_session`. As in stock, it holds tokens, and a reply's stop token stays among them."""

    def __init__(self, runner: Runner, replies: Replies) -> None:
        super().__init__()
        self._runner, self._replies = runner, replies
        self._lane, self._is_open = runner.turns.lane(), True
        self._tokens: list[int] = []

    @as_runtime_errors()
    def run_prefill(self, contents: Sequence[str]) -> None:
        self._check_open()
        if not (isinstance(contents, list | tuple) and contents and all(isinstance(text, str) for text in contents)):
            raise PluginError("run_prefill takes a list of one or more strings.")
        tokens = list(self._tokens or self._runner.language.tokenizer.encode("", add_start=True))
        for text in contents:
            tokens += self._encoded(text)
        self._replies.begin()
        options = GenerateOptions.of(self._replies.options(len(tokens), max_tokens=1))
        self._replies.prefilled = self._runner.call(tokens, options, self._lane).result()
        self._tokens = tokens

    @as_runtime_errors()
    def run_decode(self) -> Any:
        self._replies.begin()
        return litert_lm.Responses(texts=["".join(self._decode(streams=False))], scores=[0.0])

    @as_runtime_errors()
    def run_decode_async(self) -> Iterator[Any]:
        self._check_open()
        self._replies.begin()
        return (litert_lm.Responses(texts=[text]) for text in self._decode(streams=True) if text)

    @as_runtime_errors()
    def run_text_scoring(self, target_text: Sequence[str], store_token_lengths: bool = False) -> Any:
        """Each text is scored as the next reply, and none becomes part of the session."""
        if not (isinstance(target_text, list | tuple) and all(isinstance(text, str) for text in target_text)):
            raise PluginError("run_text_scoring takes a list of strings.")
        prompt, targets = self._prompt(), list(map(self._encoded, target_text))
        scored = [self._runner.score(prompt, tokens, 0, self._lane) if tokens else [] for tokens in targets]
        scores = [[one.logprob for one in text] for text in scored]
        lengths = list(map(len, targets)) if store_token_lengths else []
        return litert_lm.Responses(list(target_text), list(map(sum, scores)), lengths, scores)

    def get_benchmark_info(self) -> Any:
        return self._replies.benchmark_info()

    def cancel_process(self) -> None:
        self._replies.cancel()

    def close(self) -> None:
        self._replies.cancel()
        self._is_open, self._lane = False, self._runner.turns.lane()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode(self, *, streams: bool) -> Iterator[str]:
        with as_runtime_errors():
            prompt = self._prompt()
            call = self._runner.call(prompt, GenerateOptions.of(self._replies.options(len(prompt))), self._lane)
        tokenizer, context = self._runner.language.tokenizer, self._runner.executor.context
        for piece in self._replies.followed(call.pieces() if streams else [call.whole()]):
            self._check_open()
            if self._tokens is not prompt:
                raise PluginError("The session has moved on since this reply began, so it ends where it was left.")
            # The call may be ahead of its reader, who may never come back for the rest.
            self._tokens = prompt = (
                call.tokens()
                if piece.result
                else prompt + encode_sequel(piece.text, tokenizer, raw=False, context=context)
            )
            yield piece.text

    def _encoded(self, text: str) -> list[int]:
        check_size(len(text), self._runner.executor.context)
        return self._runner.language.tokenizer.encode(text, add_start=False)

    def _prompt(self) -> list[int]:
        self._check_open()
        if not self._tokens:
            raise PluginError("There is nothing to go on from. Call run_prefill first.")
        return self._tokens

    def _check_open(self) -> None:
        if not self._is_open:
            raise PluginError("This session is closed. Create another.")
        self._runner.executor.check_open()
