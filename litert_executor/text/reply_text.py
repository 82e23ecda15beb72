"""The text of a reply's tokens, up to its first stop string."""

from collections.abc import Sequence

from litert_executor.structured.grammar import States
from litert_executor.structured.normalizer import Normalizer
from litert_executor.text.detokenizer import Detokenizer
from litert_executor.text.reply_parser import ReplyForm
from litert_executor.text.searching import any_of
from litert_executor.text.stop_strings import StopStrings
from litert_executor.text.thoughts import ThoughtSpan
from litert_executor.text.tokenizer import Tokenizer

_STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text holds


class ReplyText:
    """Stop strings end the answer. None cuts a call short, and only one with a thought's marker ends a thought."""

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
        self._stops = StopStrings(sorted({*stops, *with_stand_ins}))
        thought_markers = [form.thoughts.opening, form.thoughts.closing, *stand_ins.values()]
        self._thought_stops = [stop for stop in with_stand_ins if any(marker in stop for marker in thought_markers)]
        self._thought = ThoughtSpan(form.thoughts, form.phase)
        self._normalizer = Normalizer(json_grammar) if json_grammar else None

    @property
    def has_stopped(self) -> bool:
        return self._stops.found

    @property
    def held(self) -> int:
        """The characters that wait, since they may become a stop string or a marker."""
        return len(self._stops.held) + len(self._thought.held)

    def add(self, token: int, *, is_in_call: bool) -> str:
        """The text that has become final with this token."""
        return self._passed(self._detokenizer.add(token), is_in_call, is_last=False)

    def finish(self, *, drops_open_bytes: bool, is_in_call: bool) -> str:
        """What has been held back, when no token will follow."""
        return self._passed("" if drops_open_bytes else self._detokenizer.finish(), is_in_call, is_last=True)

    def _passed(self, text: str, is_in_call: bool, *, is_last: bool) -> str:
        thought, answer = self._thought.add(text, is_last=is_last)
        if self._normalizer:
            answer = self._normalizer.add(answer)
        passed = self._stops.add(thought, self._thought_stops) if thought else ""
        if answer and not self.has_stopped:
            passed += self._stops.add(answer, () if is_in_call else None)
        if is_last:
            passed += self._stops.held
        return passed.translate(self._without_stand_ins)
