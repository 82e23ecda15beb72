"""The thought with which a reply may begin: its markers, and splitting it from the answer."""

import dataclasses
import enum

from litert_executor.text.markers import partial_start


@dataclasses.dataclass(frozen=True)
class ThoughtFormat:
    """The markers around a thought."""

    opening: str
    closing: str
    ending: str  # the closing with the line breaks that models write around it. Without them, they go on thinking.


FORMATS = (
    ThoughtFormat("<think>", "</think>", "\n</think>\n\n"),
    ThoughtFormat("<|channel>thought\n", "<channel|>", "\n<channel|>"),  # Gemma 4
    ThoughtFormat("[THINK]", "[/THINK]", "[/THINK]"),  # Mistral
)


class Phase(enum.Enum):
    """The part of a reply that is being written."""

    START = enum.auto()  # a thought may yet open
    THOUGHT = enum.auto()
    ANSWER = enum.auto()


class ThoughtSplitter:
    """Splits a stream of text into the thought and the rest. Only a thought at the start counts."""

    def __init__(self, markers: ThoughtFormat, phase: Phase) -> None:
        self.phase = phase
        self.has_thought = phase is Phase.THOUGHT
        self._markers = markers
        self._held = ""  # what may yet become a marker

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Returns what is now known to be thought, without its markers, and what is known to follow it."""
        if self.phase is Phase.ANSWER:
            return "", text
        text = self._held + text
        self._held = ""
        if self.phase is Phase.START:
            opening = self._markers.opening
            if text.lstrip().startswith(opening):
                self.phase = Phase.THOUGHT
                self.has_thought = True
                text = text.lstrip().removeprefix(opening)
            elif opening.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = Phase.ANSWER
                return "", text

        thought, is_closed, rest = text.partition(self._markers.closing)
        if is_closed:
            self.phase = Phase.ANSWER
            return thought, rest
        safe = len(text) if is_last else partial_start(text, [self._markers.closing])
        self._held = text[safe:]
        return text[:safe], ""


class ThoughtSpan:
    """As `ThoughtSplitter`, but it drops no text: the thought keeps its markers and the blanks after it."""

    def __init__(self, markers: ThoughtFormat, phase: Phase) -> None:
        self.held = ""  # what may yet become the opening marker
        self._splitter = ThoughtSplitter(markers, phase)
        self._has_answer = False

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        if self._has_answer:
            return "", text
        _, answer = self._splitter.add(text, is_last=is_last)
        text = self.held + text
        self.held = text.lstrip() if self._splitter.phase is Phase.START else ""
        if self._splitter.has_thought:
            answer = answer.lstrip()
            self._has_answer = bool(answer)
            return text.removesuffix(answer), answer
        self._has_answer = self._splitter.phase is Phase.ANSWER
        return "", text.removesuffix(self.held)
