"""A loaded model: text in, text out."""

import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

from litert_executor import checks
from litert_executor.api.conversation import Conversation, opening_messages
from litert_executor.engine import readers, scoring
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions, Keywords
from litert_executor.engine.prompting import prepare_prompt
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import Error, OptionError
from litert_executor.executor.tree import integers
from litert_executor.images.tokens import plain
from litert_executor.sampling.options import MOST_ALTERNATIVES
from litert_executor.sampling.sampler import Logprob
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import Prompt, encode_continuation, encode_prompt
from litert_executor.text.tools import GivenTools


class Model:
    """Made by `load`. Calls from several threads share its passes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.executor = engine.executor

    @property
    def context(self) -> int:
        """The most tokens that the cache holds: a prompt, and its answer but for the last token."""
        return self.executor.context

    @property
    def takes_images(self) -> bool:
        return self._engine.language.images is not None

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Result:
        """Answers a string, a list of messages or a list of token ids. docs/api.md describes the options."""
        return readers.result(self._engine, self._request(prompt, options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Keywords]) -> list[Result]:
        """Answers many prompts in shared passes. Each result is what `generate` gives for that prompt alone.

        Every prompt is checked before any is run.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise OptionError(
                f"prompts must be a list of prompts, not {type(prompts).__name__}. For one prompt, use generate.",
                option="prompts",
            )
        chosen = GenerateOptions.of(options)
        self.executor.check_open()
        prepared = []
        for index, prompt in enumerate(prompts):
            try:
                prepared.append(prepare_prompt(prompt, chosen, self._engine.language, self.context))
                self.executor.checked_prompt(prepared[-1].tokens)
            except Error as error:
                error.args = (f"prompts[{index}]: {error}",)
                raise
        requests = (self._engine.request(one.tokens, chosen, one.form) for one in prepared)
        return list(readers.results(self._engine, requests))

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Generator[Piece, None, None]:
        """As `generate`, piece by piece. Bad input is refused here, before the first piece is asked for."""
        return readers.pieces(self._engine, self._request(prompt, options))

    def astream(self, prompt: Prompt, **options: Unpack[Keywords]) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`."""
        return readers.async_pieces(self._engine, self._request(prompt, options))

    def tokenize(self, prompt: Prompt, **options: Unpack[Keywords]) -> list[int]:
        """The `prompt_tokens` that `generate` would give with these options, even if the context cannot hold them."""
        tokens = self._encoded(prompt, GenerateOptions.of(options))
        self.executor.check_vocabulary(tokens, "The prompt", "prompt")
        return plain(tokens)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of token ids, with special tokens spelled out."""
        self.executor.check_open()
        tokens = integers(tokens, "Token ids")
        self.executor.check_vocabulary(tokens, "The list", "tokens")
        return self._engine.language.tokenizer.decode(tokens, with_special=True)

    def score(
        self, text: str | Sequence[int], *, prompt: Prompt | None = None, raw: bool = False, logprobs: int = 0
    ) -> list[Logprob]:
        """The log-probability of each token of `text`, as an answer to `prompt`.

        Without a prompt, the first token is only read, unless the tokenizer puts a start token before it.
        """
        alternatives = checks.whole_number("logprobs", logprobs, 0, MOST_ALTERNATIVES)
        self.executor.check_open()
        tokenizer = self._engine.language.tokenizer
        text = text if isinstance(text, str) else integers(text, "A text to score that is not a string")
        if prompt is None:
            whole = encode_prompt(text, tokenizer, None, PromptOptions(raw=raw), context=self.context)
            before, tokens = whole[:1], whole[1:]
        else:
            before = self._encoded(prompt, PromptOptions(raw=raw))
            tokens = encode_continuation(text, tokenizer, raw=raw, context=self.context)
        if not tokens:
            raise OptionError(
                "There is no token to score. Give a longer text, or a prompt for it to follow.", option="text"
            )
        return scoring.score(self._engine, before, tokens, alternatives)

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        tools: GivenTools | None = None,
        drop_oldest: bool = False,
    ) -> Conversation:
        """Starts a conversation.

        `messages` is a history to go on from. `drop_oldest` lets turns go when the context is full.
        """
        return Conversation(self._engine, opening_messages(system, messages), tools, drop_oldest)

    def restore(self, path: str | os.PathLike[str]) -> Conversation:
        """The conversation that `Conversation.save` wrote, with its KV cache."""
        return Conversation.restored(self._engine, checks.path("The saved conversation", path))

    def close(self) -> None:
        """Frees the model. An environment that was passed to `load` stays open."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, options: Mapping[str, Any]) -> Request:
        return self._engine.request_for(prompt, GenerateOptions.of(options))

    def _encoded(self, prompt: Prompt, options: PromptOptions) -> list[int]:
        self.executor.check_open()
        language = self._engine.language
        return encode_prompt(
            prompt, language.tokenizer, language.template, options, context=self.context, images=language.images
        )
