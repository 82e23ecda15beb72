"""Which of an earlier request's cached tokens a new one may reuse: those of the whole messages that both have.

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
from litert_executor.engine.results import Result
from litert_executor.engine.session import Session
from litert_executor.engine.snapshot import shared_length
from litert_executor.errors import Error
from litert_executor.text.messages import INSTRUCTIONS
from litert_executor.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
Encode = Callable[[Sequence[Message], GenerateOptions], list[int]]


@dataclasses.dataclass
class Record:
    """What is remembered of a request: its session, and digests that only the same text gives."""

    session: Session
    digests: list[bytes]  # of its scope, and then with each further message
    prompt_tokens: int
    prompt_size: int = 0  # of a raw prompt, in characters or token ids
    system_end: int = 0  # the number of messages up to its last system message that may lie at the front
    schema: bytes = b""  # a digest. The model may be shown the schema.
    reply: "Reply | None" = None


@dataclasses.dataclass(frozen=True)
class Reply:
    digest: bytes  # with all that came before it
    end: int  # with the prompt: in messages, or in a raw prompt's characters or token ids
    tokens: int = 0  # with those of the raw prompt


class ChatPrompt:
    def __init__(
        self,
        scope: object,
        messages: Sequence[Message],
        tokens: list[int],
        options: GenerateOptions,
        encode: Encode,
        tokenizer: Tokenizer,
    ) -> None:
        """`messages` are checked ones, and `tokens` are what `encode` makes of them."""
        self._messages, self._tokens, self._options = messages, tokens, options
        self._encode, self._tokenizer = encode, tokenizer
        self._boundaries: dict[tuple[int, bool], int] = {}

        root = _digest(b"chat", [scope, options.tools or None, options.template_options or None, options.thinking])
        digests = list(itertools.accumulate(map(_without_empty_fields, messages), _digest, initial=root))
        self.record = Record(
            Session(),
            digests,
            len(tokens),
            system_end=self._system_end(),
            schema=_digest(b"", None if options.hide_format else options.json_schema),
        )

    def reuse_limits(self, earlier: Sequence[Record]) -> dict[Session, int]:
        limits = {record.session: self._prompt_limit(record) for record in earlier}
        replies = [(record.reply.end, record) for record in earlier if record.reply and self._has(record.reply)]
        if replies:  # only the latest, as it holds the others and each costs a rendering
            count, record = max(replies, key=lambda pair: pair[0])
            limits[record.session] = max(limits[record.session], self._boundary(count, record))
        return limits

    def note_reply(self, result: Result) -> None:
        before, content = len(self._messages), result.content
        if self._options.continue_final_message:
            before -= 1
            content = self._messages[-1]["content"] + content
        calls = [[call["name"], call["arguments"]] for call in result.tool_calls]
        digest = _reply_digest(self.record.digests[before], result.reasoning, content, calls)
        self.record.reply = Reply(digest, before + 1)

    def _system_end(self) -> int:
        """A later system message does not count if the template leaves it after the user's message before it."""
        end = 0
        question = text = ""
        for count, message in enumerate(self._messages, 1):
            if message["role"] == "user":
                question = message["content"].strip()
            elif message["role"] in INSTRUCTIONS:
                text = text or (question and self._tokenizer.decode(self._tokens))
                is_in_place = question and 0 <= text.find(question) < text.rfind(message["content"].strip())
                end = end if is_in_place else count
        return end

    def _prompt_limit(self, record: Record) -> int:
        common = sum(ours == theirs for ours, theirs in zip(self.record.digests, record.digests, strict=False))
        if common == len(record.digests) and record.schema == self.record.schema:
            return record.prompt_tokens
        count = common - 1  # the first digest is the scope's
        # A template may move a later system message to the front, among the tokens of the common ones.
        if count < record.system_end or not (count or self._options.tools):
            return 0
        return self._boundary(count, record)

    def _has(self, reply: Reply) -> bool:
        """Whether the whole reply has been sent back, with its thought."""
        if reply.end > len(self._messages) or self._messages[reply.end - 1]["role"] != "assistant":
            return False
        message = self._messages[reply.end - 1]
        try:
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [[function["name"], json.loads(function["arguments"])] for function in functions]
        except (LookupError, TypeError, ValueError, RecursionError):  # so they are not as we wrote them
            return False
        thought = str(message.get("reasoning_content") or "")
        return _reply_digest(self.record.digests[reply.end - 1], thought, message["content"], calls) == reply.digest

    def _boundary(self, count: int, record: Record) -> int:
        """How many of the prompt's tokens follow from its first `count` messages alone."""
        # The schema is shown after the user's last message, and must not be compared with another one.
        has_last_turn = all(message["role"] != "user" for message in self._messages[count:])
        key = count, has_last_turn and record.schema == self.record.schema
        if key not in self._boundaries:
            self._boundaries[key] = shared_length(self._tokens, self._rendering(*key))
        return self._boundaries[key]

    def _rendering(self, count: int, with_schema: bool) -> list[int]:
        """The tokens of the first `count` messages, followed by nothing that a client chose."""
        messages = self._messages[:count]
        schema = self._options.json_schema if with_schema else None
        options = dataclasses.replace(self._options, continue_final_message=False, json_schema=schema)
        if messages:
            with contextlib.suppress(Error):
                tokens = self._encode(messages, options)
                is_system = messages[-1]["role"] in INSTRUCTIONS
                if not is_system or messages[-1]["content"].strip() in self._tokenizer.decode(tokens):
                    return tokens
        try:  # some templates show tools and system messages only within a user's turn
            return self._encode([*messages, {"role": "user", "content": ""}], options)
        except Error:
            return []


class RawPrompt:
    """A raw prompt counts as one message, and so does its completion."""

    def __init__(self, scope: object, prompt: str | list[int], tokens: list[int], tokenizer: Tokenizer) -> None:
        self._prompt, self._tokenizer = prompt, tokenizer
        self._root = _digest(b"raw", scope)
        self.record = Record(Session(), [self._root, _digest(self._root, prompt)], len(tokens), len(prompt))

    def reuse_limits(self, earlier: Sequence[Record]) -> dict[Session, int]:
        return {record.session: self._limit(record) for record in earlier if record.digests[0] == self._root}

    def note_reply(self, result: Result) -> None:
        def text_length(count: int) -> int:
            return len(self._tokenizer.decode(result.tokens[:count]))

        # The last tokens may spell a stop string, which is no part of the completion.
        shown = bisect.bisect_right(range(1, len(result.tokens) + 1), len(result.text), key=text_length)
        whole = self._prompt + result.text if isinstance(self._prompt, str) else self._prompt + result.tokens[:shown]
        self.record.reply = Reply(_digest(self._root, whole), len(whole), self.record.prompt_tokens + shown)

    def _limit(self, record: Record) -> int:
        if record.reply and self._starts_with(record.reply.digest, record.reply.end):
            return record.reply.tokens
        return record.prompt_tokens if self._starts_with(record.digests[1], record.prompt_size) else 0

    def _starts_with(self, digest: bytes, size: int) -> bool:
        return _digest(self._root, self._prompt[:size]) == digest


def _without_empty_fields(message: Message) -> list[tuple[str, Any]]:
    return sorted((name, value) for name, value in message.items() if value not in (None, []))


def _reply_digest(before: bytes, thought: str, content: str, calls: list[list[Any]]) -> bytes:
    return _digest(before, ["reply", thought.strip(), content.strip(), calls])


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.sha256(before + json.dumps(value).encode()).digest()
