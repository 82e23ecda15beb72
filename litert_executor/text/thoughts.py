"""The thought with which a reply may begin."""

import dataclasses
import enum

from litert_executor.text.searching import partial_start


@dataclasses.dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str
    ending: str  # the closing with the line breaks that models write around it. Without them, they go on thinking.

    @classmethod
    def named_in(cls, template: str) -> "ThoughtFormat | None":
        return next((one for one in FORMATS if one.closing in template), None)


FORMATS = (
    ThoughtFormat("<think>", "</think>", "\n</think>\n\n"),
    ThoughtFormat("<|channel>thought\n", "<channel|>", "\n<channel|>"),  # Gemma 4
    ThoughtFormat("[THINK]", "[/THINK]", "[/THINK]"),  # Mistral
)


class Phase(enum.Enum):
    START = enum.auto()  # a thought may yet open
    THOUGHT = enum.auto()
    ANSWER = enum.auto()


class ThoughtSpan:
    """Splits a stream of text as it was written: the thought with its markers and the blanks after it, and the rest."""

    def __init__(self, markers: ThoughtFormat, phase: Phase) -> None:
        self._splitter = ThoughtSplitter(markers, phase)
        self.held = ""  # what may yet become the opening marker
        self._has_answer = False

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        if self._has_answer:
            return "", text
        _, answer = self._splitter.add(text, is_last=is_last)
        text, self.held = self.held + text, ""
        if self._splitter.has_thought:
            answer = answer.lstrip()
            self._has_answer = bool(answer)
            return text[: len(text) - len(answer)], answer
        self._has_answer = self._splitter.phase is Phase.ANSWER
        self.held = "" if self._has_answer else text.lstrip()
        return "", text.removesuffix(self.held)


class ThoughtSplitter:
    """Splits a stream of text into the thought and the rest. Only a thought at the start counts."""

    def __init__(self, markers: ThoughtFormat, phase: Phase) -> None:
        self._markers, self.phase, self.has_thought = markers, phase, phase is Phase.THOUGHT
        self._held = ""  # what may yet become a marker

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Returns what is now known to be thought, without its markers, and what is known to follow it."""
        opening, closing, text, self._held = self._markers.opening, self._markers.closing, self._held + text, ""
        if self.phase is Phase.START:
            if text.lstrip().startswith(opening):
                self.phase, self.has_thought, text = Phase.THOUGHT, True, text.lstrip().removeprefix(opening)
            elif opening.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = Phase.ANSWER
        if self.phase is Phase.ANSWER:
            return "", text
        thought, is_closed, rest = text.partition(closing)
        if is_closed:
            self.phase = Phase.ANSWER
        elif not is_last:
            safe = partial_start(text, [closing])
            thought, self._held = text[:safe], text[safe:]
        return thought, rest
