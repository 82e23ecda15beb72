"""Turns a reply's tokens into text as they come, up to the first stop string."""

from collections.abc import Mapping, Sequence

from litert_executor.structured.grammar import Normalizer, States
from litert_executor.text.markers import StopStrings, any_of
from litert_executor.text.reply_parser import ReplyForm
from litert_executor.text.thoughts import ThoughtSpan
from litert_executor.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what an unfinished character decodes to
_STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text holds


class Detokenizer:
    """Decodes tokens one at a time, and never gives out half a character.

    It decodes only a short window, so a token's cost does not grow with the text.
    """

    def __init__(
        self, tokenizer: Tokenizer, spelled: Mapping[int, str] | None = None, *, keeps_first_space: bool = False
    ) -> None:
        """Special tokens have no text, but for those that are `spelled`.

        Some tokenizers drop a space at the start of a text. `keeps_first_space` is for a reply that needs it.
        """
        self._tokenizer = tokenizer
        self._spelled = spelled or {}
        self._settled: list[int] = []  # the last finished tokens: a token's leading space depends on having some
        self._settled_text = ""
        self._open: list[int] = []  # tokens that end inside a character
        self._given = 0  # characters of the open tokens' text that have gone out
        for token in tokenizer.encode("a", add_start=False) if keeps_first_space else ():
            self.add(token)

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._spelled:
            return self.finish() + self._spelled[token]
        if not self._tokenizer.has_text(token):
            return ""
        self._open.append(token)
        text = self._open_text()
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._given :]
        self._given += len(new)
        if whole == text:
            self._settled = self._open
            self._settled_text = self._tokenizer.decode(self._settled)
            self._clear_open()
        return new

    def finish(self) -> str:
        """Ends any unfinished character, and returns the replacement characters that it decodes to."""
        rest = self._open_text()[self._given :]
        self._clear_open()
        return rest

    def _clear_open(self) -> None:
        self._open = []
        self._given = 0

    def _open_text(self) -> str:
        text = self._tokenizer.decode(self._settled + self._open)
        if text.startswith(self._settled_text):
            return text[len(self._settled_text) :]
        return self._tokenizer.decode(self._open)  # with byte fallback, an open byte spoils the bytes before it


class ReplyText:
    """The text of a reply's tokens, up to its first stop string.

    Stop strings end the answer. None cuts a tool call short, and only one that holds a marker ends a thought.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        form: ReplyForm,
        stops: Sequence[str],
        *,
        keeps_first_space: bool,
        json_grammar: States,
    ) -> None:
        """With a `json_grammar`, the answer is JSON that it allows, and is normalized."""
        markers = tokenizer.special_tokens_in(form.markers)
        # Other special tokens have no text. Those in a stop string get a stand-in for as long as it takes to find that.
        silent = {token: text for token, text in tokenizer.special_tokens_in(stops).items() if token not in markers}
        stand_ins = dict(zip(silent.values(), map(chr, _STAND_INS), strict=False))
        spelled = markers | {token: stand_ins[text] for token, text in silent.items() if text in stand_ins}
        pattern = any_of(frozenset(stand_ins))
        with_stand_ins = [pattern.sub(lambda match: stand_ins[match[0]], stop) for stop in stops]

        self._detokenizer = Detokenizer(tokenizer, spelled, keeps_first_space=keeps_first_space)
        self._without_stand_ins = dict.fromkeys(map(ord, stand_ins.values()))
        self._stops = StopStrings()
        self._answer_stops = sorted({*stops, *with_stand_ins})
        thought_markers = [form.thoughts.opening, form.thoughts.closing, *stand_ins.values()]
        self._thought_stops = [stop for stop in with_stand_ins if any(marker in stop for marker in thought_markers)]
        self._thought = ThoughtSpan(form.thoughts, form.phase)
        self._normalizer = Normalizer(json_grammar) if json_grammar else None

    @property
    def has_stopped(self) -> bool:
        return self._stops.found

    @property
    def held(self) -> int:
        """How many characters are held back, since they may become a stop string or a marker."""
        return len(self._stops.held) + len(self._thought.held)

    def add(self, token: int, *, is_in_call: bool) -> str:
        """The text that has become final with this token."""
        return self._final_text(self._detokenizer.add(token), is_in_call, is_last=False)

    def finish(self, *, drops_open_bytes: bool, is_in_call: bool) -> str:
        """What has been held back, when no token will follow."""
        return self._final_text("" if drops_open_bytes else self._detokenizer.finish(), is_in_call, is_last=True)

    def _final_text(self, text: str, is_in_call: bool, *, is_last: bool) -> str:
        thought, answer = self._thought.add(text, is_last=is_last)
        if self._normalizer:
            answer = self._normalizer.add(answer)
        final = self._stops.add(thought, self._thought_stops) if thought else ""
        if answer and not self.has_stopped:
            final += self._stops.add(answer, () if is_in_call else self._answer_stops)
        if is_last:
            final += self._stops.held
        return final.translate(self._without_stand_ins)
