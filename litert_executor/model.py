"""A loaded model: text in, text out."""

import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self

from drafters.errors import Error
from drafters.tree import integers
from litert_executor import checks
from litert_executor.conversations.conversation import Conversation
from litert_executor.conversations.history import opening_messages
from litert_executor.decoding.call import Call
from litert_executor.decoding.options import MOST_ALTERNATIVES, GenerateOptions
from litert_executor.decoding.results import Logprob, Piece, Result
from litert_executor.decoding.runner import Runner
from litert_executor.text.prompt import Prompt, encode_prompt, encode_sequel
from litert_executor.text.tool_calls import CallFormat, Tools


class Model:
    """Made by `load`. Calls from several threads are served in turn."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.executor = runner, runner.executor

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answers a string, a list of messages or a list of token ids. docs/api.md lists the options."""
        return self._call(prompt, options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """As `generate`, piece by piece. Bad input is refused here, before the first piece is asked for."""
        return self._call(prompt, options).pieces()

    def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`."""
        return self._call(prompt, options).async_pieces()

    def score(
        self, text: str | Sequence[int], *, prompt: Prompt | None = None, raw: bool = False, logprobs: int = 0
    ) -> list[Logprob]:
        """The log-probability of each token of `text`, as an answer to `prompt`.

        Without a prompt, the first token is only read, unless the tokenizer puts a start token before it.
        """
        alternatives = checks.whole_number("logprobs", logprobs, 0, MOST_ALTERNATIVES)
        self.executor.check_open()
        tokenizer, context = self._runner.language.tokenizer, self.executor.context
        text = text if isinstance(text, str) else integers(text, "A text to score that is not a string")
        if prompt is None:
            whole = encode_prompt(text, tokenizer, None, raw=checks.switch("raw", raw), context=context)
            before, tokens = whole[:1], whole[1:]
        else:
            before, tokens = (
                self._encoded(prompt, GenerateOptions(raw=raw)),
                encode_sequel(text, tokenizer, raw=raw, context=context),
            )
        if not tokens:
            raise Error("There is no token to score. Give a longer text, or a prompt for it to follow.")
        return self._runner.score(before, tokens, alternatives)

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        tools: Tools | None = None,
        drop_oldest: bool = False,
    ) -> Conversation:
        """`messages` is a history to go on from. `drop_oldest` lets turns go when the context is full."""
        return Conversation(self._runner, opening_messages(system, messages), tools, drop_oldest)

    def restore(self, path: str | os.PathLike[str]) -> Conversation:
        """The conversation that `Conversation.save` wrote, with its cached rows."""
        return Conversation.restored(self._runner, checks.path("The saved conversation", path))

    def close(self) -> None:
        """Frees the model. An environment that was passed to `load` stays open."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, prompt: Prompt, options: Mapping[str, Any]) -> Call:
        chosen = GenerateOptions.of(options)
        self.executor.check_open()
        tokens, language = self._encoded(prompt, chosen), self._runner.language
        if chosen.tools and language.template:
            return self._runner.call(
                tokens, chosen, call_format=CallFormat.of(language.template, language.tokenizer, chosen.tools)
            )
        return self._runner.call(tokens, chosen)

    def _encoded(self, prompt: Prompt, options: GenerateOptions) -> list[int]:
        language, context = self._runner.language, self.executor.context
        return encode_prompt(
            prompt, language.tokenizer, language.template, raw=options.raw, context=context, tools=options.tools
        )
