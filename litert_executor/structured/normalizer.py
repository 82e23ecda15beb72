"""Gives JSON one form while it is written: on one line, with `", "` and `": "`, and an integer without `.0`.

The model is free to spell it as it likes, since to overrule it could change the values that follow.
"""

from litert_executor.structured.grammar import Match, States


class Normalizer:
    def __init__(self, grammar: States) -> None:
        """The text is one that the `grammar` allows."""
        self._match: Match | None = Match(grammar)

    def add(self, text: str) -> str:
        return "".join(map(self._normalized, text))

    def _normalized(self, character: str) -> str:
        self._match = self._match and self._match.after(character.encode())
        forms = (state.normal_form(character) for state in self._match.states) if self._match else ()
        return next((form for form in forms if form is not None), character)
