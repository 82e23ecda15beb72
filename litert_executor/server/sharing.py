"""Decides which of an earlier request's cached tokens a new one may reuse: those of the whole messages that both have.

Reuse shows in `usage` and in time. Reuse by the token would let a client guess another's prompt token by token. So
prompts are matched by the digests of whole messages, and never by their text or tokens, which a message can imitate.
"""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prompting import PreparedPrompt
from litert_executor.engine.results import Result
from litert_executor.engine.session import Session
from litert_executor.errors import Error
from litert_executor.executor.batch import common_prefix_length
from litert_executor.text.image_parts import text_of
from litert_executor.text.messages import INSTRUCTIONS
from litert_executor.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
Encode = Callable[[Sequence[Message], GenerateOptions], PreparedPrompt]


@dataclasses.dataclass(frozen=True)
class PromptKey:
    """Identifies a prompt without holding its text."""

    digests: list[bytes]  # a hash chain: first of its scope, and then with each further message
    token_count: int
    raw_length: int = 0  # of a raw prompt, in characters or token ids
    system_end: int = 0  # the number of messages up to the last system message that the template may move to the front
    schema_digest: bytes = b""  # of a schema that the model may be shown


@dataclasses.dataclass(frozen=True)
class ReplyKey:
    """Identifies a prompt together with its reply."""

    digest: bytes
    length: int  # in messages, or in a raw prompt's characters or token ids
    token_count: int = 0  # only for a raw prompt


@dataclasses.dataclass
class Record:
    """What the server remembers of a choice. Its KV cache can be reused for as long as the record lives."""

    prompt: PromptKey
    session: Session = dataclasses.field(default_factory=Session)
    reply: ReplyKey | None = None  # once the choice has finished


class ChatPrompt:
    """A prompt of messages. `messages` are checked ones, and `tokens` are what `encode` makes of them."""

    def __init__(
        self,
        scope: object,
        messages: Sequence[Message],
        tokens: list[int],
        options: GenerateOptions,
        encode: Encode,
        tokenizer: Tokenizer,
    ) -> None:
        self.messages = messages
        self.tokens = tokens
        self._options = options
        self._encode = encode
        self._tokenizer = tokenizer
        self._prefix_lengths: dict[tuple[int, bool], int] = {}  # each costs a rendering

        root = _digest(b"chat", [scope, options.tools or None, options.template_options or None, options.thinking])
        digests = list(itertools.accumulate(map(_without_empty_fields, messages), _digest, initial=root))
        schema_digest = _digest(b"", None if options.hide_format else options.json_schema)
        self.key = PromptKey(digests, len(tokens), system_end=self._system_end(), schema_digest=schema_digest)

    def reuse_limits(self, earlier: Sequence[Record]) -> dict[Session, int]:
        """How many leading tokens this prompt may reuse of each earlier choice."""
        limits = {record.session: self._prompt_limit(record.prompt) for record in earlier}
        replies = [(record.reply.length, record) for record in earlier if record.reply and self._has(record.reply)]
        if replies:  # only the latest counts, as it holds the others and each costs a rendering
            count, record = max(replies, key=lambda pair: pair[0])
            limits[record.session] = max(limits[record.session], self._prefix_length(count, record.prompt))
        return limits

    def reply_key(self, result: Result) -> ReplyKey:
        position = len(self.messages)
        content = result.content
        if self._options.continue_final_message:
            position -= 1
            content = self.messages[-1]["content"] + content
        calls = [[call["name"], call["arguments"]] for call in result.tool_calls]
        return ReplyKey(_reply_digest(self.key.digests[position], result.reasoning, content, calls), position + 1)

    def _system_end(self) -> int:
        """A later system message does not count if the template leaves it after the user's message before it."""
        end = 0
        question = ""
        rendered = ""
        for count, message in enumerate(self.messages, 1):
            if message["role"] == "user":
                question = text_of(message["content"], "<an image>").strip()  # which is never found
            elif message["role"] in INSTRUCTIONS:
                if question and not rendered:
                    rendered = self._tokenizer.decode(self.tokens)
                is_in_place = question and 0 <= rendered.find(question) < rendered.rfind(message["content"].strip())
                if not is_in_place:
                    end = count
        return end

    def _prompt_limit(self, other: PromptKey) -> int:
        equal_digests = sum(ours == theirs for ours, theirs in zip(self.key.digests, other.digests, strict=False))
        if equal_digests == len(other.digests) and other.schema_digest == self.key.schema_digest:
            return other.token_count
        common_messages = equal_digests - 1  # the first digest is the scope's, so another scope gives -1
        # A template may move a later system message to the front, among the tokens of the common ones.
        if common_messages < other.system_end or not (common_messages or self._options.tools):
            return 0
        return self._prefix_length(common_messages, other)

    def _has(self, reply: ReplyKey) -> bool:
        """Whether the client has sent back the whole of this reply, with its thought."""
        position = reply.length - 1
        if position >= len(self.messages) or self.messages[position]["role"] != "assistant":
            return False
        message = self.messages[position]
        try:
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [[function["name"], json.loads(function["arguments"])] for function in functions]
        except (LookupError, TypeError, ValueError, RecursionError):  # so they are not as we wrote them
            return False
        thought = str(message.get("reasoning_content") or "")
        return _reply_digest(self.key.digests[position], thought, message["content"], calls) == reply.digest

    def _prefix_length(self, count: int, other: PromptKey) -> int:
        """How many of the prompt's tokens follow from its first `count` messages alone."""
        # The schema is shown after the user's last message, and must not be compared with another schema.
        has_last_turn = all(message["role"] != "user" for message in self.messages[count:])
        with_schema = has_last_turn and other.schema_digest == self.key.schema_digest
        if (count, with_schema) not in self._prefix_lengths:
            prefix = self._render_prefix(count, with_schema)
            self._prefix_lengths[count, with_schema] = common_prefix_length(self.tokens, prefix)
        return self._prefix_lengths[count, with_schema]

    def _render_prefix(self, count: int, with_schema: bool) -> list[int]:
        """The tokens of the first `count` messages, followed by nothing that a client chose."""
        messages = self.messages[:count]
        schema = self._options.json_schema if with_schema else None
        options = dataclasses.replace(self._options, continue_final_message=False, json_schema=schema)
        if messages:
            with contextlib.suppress(Error):
                tokens = self._encode(messages, options).tokens
                is_system = messages[-1]["role"] in INSTRUCTIONS
                if not is_system or messages[-1]["content"].strip() in self._tokenizer.decode(tokens):
                    return tokens
        try:  # some templates show tools and system messages only within a user's turn
            return self._encode([*messages, {"role": "user", "content": ""}], options).tokens
        except Error:
            return []


class RawPrompt:
    """A prompt of raw text or token ids. It counts as one message, and so does its completion."""

    def __init__(self, scope: object, prompt: str | list[int], tokens: list[int], tokenizer: Tokenizer) -> None:
        self.tokens = tokens
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._root = _digest(b"raw", scope)
        self.key = PromptKey([self._root, _digest(self._root, prompt)], len(tokens), raw_length=len(prompt))

    def reuse_limits(self, earlier: Sequence[Record]) -> dict[Session, int]:
        """How many leading tokens this prompt may reuse of each earlier choice."""
        return {record.session: self._limit(record) for record in earlier if record.prompt.digests[0] == self._root}

    def reply_key(self, result: Result) -> ReplyKey:
        def text_length(count: int) -> int:
            return len(self._tokenizer.decode(result.tokens[:count]))

        # The last tokens may spell a stop string, which is no part of the completion.
        shown = bisect.bisect_right(range(1, len(result.tokens) + 1), len(result.text), key=text_length)
        whole = self._prompt + result.text if isinstance(self._prompt, str) else self._prompt + result.tokens[:shown]
        return ReplyKey(_digest(self._root, whole), len(whole), len(self.tokens) + shown)

    def _limit(self, record: Record) -> int:
        if record.reply and self._starts_with(record.reply.digest, record.reply.length):
            return record.reply.token_count
        if self._starts_with(record.prompt.digests[1], record.prompt.raw_length):
            return record.prompt.token_count
        return 0

    def _starts_with(self, digest: bytes, length: int) -> bool:
        return _digest(self._root, self._prompt[:length]) == digest


def _without_empty_fields(message: Message) -> list[tuple[str, Any]]:
    return sorted((name, value) for name, value in message.items() if value not in (None, []))


def _reply_digest(before: bytes, thought: str, content: str, calls: list[list[Any]]) -> bytes:
    return _digest(before, ["reply", thought.strip(), content.strip(), calls])


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.sha256(before + json.dumps(value, default=repr).encode()).digest()  # an image shows its digest
