"""The course of one conversation that the model writes with itself, token by token."""

import collections
import dataclasses
import itertools
import random
import re
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import NamedTuple

from converters.checkpoint.checkpoint import Checkpoint
from converters.training import recipes
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from litert_executor.text.rendering import THINKING_SWITCHES
from litert_executor.text.tokenizer import JsonTokenizer

_ANSWER_TOKENS = 144
_ANSWER_TEMPERATURES = (0.0, 0.0, 0.4, 0.7)
_PROMPT_TEMPERATURE = 0.85
_GRACE = 24  # tokens in which to finish a sentence
_PHRASE = 10  # tokens
_PASSAGE, _MOST_PASSAGES = 1200, 2000  # characters; and from one text, evenly spread
_MARKS = ("\ue000", "\ue001", "\ue002")  # stand for the messages while the template is taken apart


@dataclasses.dataclass(frozen=True)
class Draw:
    """Asks the model for the next token."""

    temperature: float
    may_stop: bool
    is_answer: bool = False


# Yields the next token, or a draw. It is sent the token that was then appended.
Script = Generator[int | Draw, int, None]


class Frames(NamedTuple):
    """The tokens that a chat template puts before a prompt, between it and its answer, and before the next prompt."""

    opening: list[int]
    to_answer: list[int]
    to_prompt: list[int]


class Scripts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stop_tokens: Collection[int] = checkpoint.text.stop_tokens()
        self._tokenizer = JsonTokenizer(checkpoint.text.tokenizer_json().encode())
        self._answered: set[tuple[int, ...]] = set()
        source = checkpoint.text.chat_template
        self._template = ChatTemplate(source, checkpoint.text.special_tokens()) if source else None
        # The template's own way first, and then the other one, if it has a switch for thinking.
        ways = [{}, *(dict.fromkeys(THINKING_SWITCHES, thinks) for thinks in (False, True))]
        self.frames = [
            Frames(self._tokenizer.encode(opening, add_start=self._template is None), *map(self._encode, rest))
            for opening, *rest in dict.fromkeys(_frames(self._template, variables) for variables in ways)
        ]

    def framed(self, prompt: str) -> list[int]:
        """A conversation's tokens up to its first answer, just as `generate` would make them."""
        return encode_prompt(prompt, self._tokenizer, self._template, PromptOptions(), context=len(prompt) + 1024)

    def about(self, text: str, room: int) -> list[list[int]]:
        """Prompts of at most `room` tokens that each hold a passage of the text, and a task about it."""
        starts, rng, prompts = range(0, len(text), _PASSAGE), random.Random(0), []
        for start in starts[:: 1 + len(starts) // _MOST_PASSAGES]:
            passage, task = text[start : start + _PASSAGE].strip(), rng.choice(recipes.WHOLE_TASKS)
            while passage and len(prompt := self.framed(f"{passage}\n\n{task}")) > room:
                passage = passage[: len(passage) * 3 // 4]
            prompts += [prompt] if passage else []
        return prompts

    def own(self, rng: random.Random, frames: Frames, *, long: bool) -> Script:
        """The model writes both sides, without end."""
        yield from _forced(frames.opening)
        yield from self._prompt(rng.choice(recipes.LONG if long else recipes.SHORT), rng, frames)
        yield from self._answers(
            rng, frames, recipes.AFTER_LONG if long else recipes.AFTER_SHORT, rng.choice(_ANSWER_TEMPERATURES)
        )

    def answering(self, prompt: Sequence[int], rng: random.Random, *, counts: bool = True) -> Script:
        """A script that answers a given prompt. A second greedy answer to it would only repeat the first.

        Unless it `counts`, the prompt goes unanswered, and the model asks the next question itself.
        """
        frames = self.frames[0]
        if not counts:
            yield from _forced([*prompt, *frames.to_prompt])
            yield from self._prompt(rng.choice(recipes.SHORT), rng, frames)
            yield from self._answers(rng, frames, recipes.AFTER_SHORT, 0.0)
        temperature = _ANSWER_TEMPERATURES[-1] if tuple(prompt) in self._answered else 0.0
        self._answered.add(tuple(prompt))
        yield from _forced(prompt)
        yield from self._answers(rng, frames, recipes.AFTER_SHORT, temperature)

    def _answers(self, rng: random.Random, frames: Frames, follow_ups: Sequence[str], temperature: float) -> Script:
        while True:
            yield from self._written(_ANSWER_TOKENS, Draw(temperature, True, is_answer=True))
            yield from _forced(frames.to_prompt)
            yield from self._prompt(rng.choice(follow_ups), rng, frames)
            temperature = rng.choice(_ANSWER_TEMPERATURES)

    def _prompt(self, recipe: str, rng: random.Random, frames: Frames) -> Script:
        while "{" in recipe:
            recipe = re.sub(r"\{(\w+)\}", lambda found: rng.choice(recipes.WORDS[found[1]]), recipe)
        for text, count, insist in re.findall(r"([^<]*)(?:<(\d+)(\+?)>)?", recipe):
            yield from _forced(self._encode(text))
            if count:
                length = rng.randint(int(count) // 2, int(count)) if insist else int(count)
                yield from self._written(length, Draw(_PROMPT_TEMPERATURE, may_stop=not insist))
        yield from _forced(frames.to_answer)

    def _written(self, length: int, draw: Draw) -> Script:
        """Ends at a stop token, which is not appended, or at the first end of a sentence after `length` tokens.

        It also ends once it goes round in circles, which would teach little more.
        """
        last: tuple[int, ...] = ()
        phrases: collections.Counter[tuple[int, ...]] = collections.Counter()
        for count in itertools.count(1):
            token = yield draw
            last = (*last, token)[-_PHRASE:]
            phrases[last] += 1
            if token in self.stop_tokens or count >= length + _GRACE or phrases[last] > 2:
                return
            if count >= length and self._tokenizer.decode([token]).endswith((".", "?", "!", "\n")):
                return

    def _encode(self, text: str) -> list[int]:
        """Tokenizes as in the middle of a text: some tokenizers put a space before its start."""
        lead, led = (self._tokenizer.encode(part, add_start=False) for part in ("\n", f"\n{text}"))
        return led[len(lead) :] if led[: len(lead)] == lead else self._tokenizer.encode(text, add_start=False)


def _forced(tokens: Sequence[int]) -> Script:
    for token in tokens:  # noqa: UP028 - a list's iterator cannot be sent to
        yield token


def _frames(template: ChatTemplate | None, variables: Mapping[str, bool]) -> tuple[str, str, str]:
    if template is None:
        return "", "\n", "\n\n"
    messages = [
        {"role": role, "content": mark} for role, mark in zip(("user", "assistant", "user"), _MARKS, strict=True)
    ]
    texts = (template.render(part, variables=variables) for part in (messages[:1], messages))
    first, whole = (re.split(f"[{''.join(_MARKS)}]", text) for text in texts)
    if (len(first), len(whole)) != (2, 4):
        raise Error("The model's chat template does not write each message once. Mend it in the checkpoint.")
    return first[0], first[1], whole[2]
