"""Sets of numbers, which can say whether the start of a number can still be finished. The arithmetic is exact."""

import bisect
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

LARGEST = Fraction(repr(sys.float_info.max))
_SMALLEST = Fraction(repr(math.ulp(0)))
_PREFIX = re.compile(r"(-?)(?:(0|[1-9][0-9]{0,308})(?:\.([0-9]{0,340}))?(?:(?<!\.)[eE]([+-]?[0-9]{0,3}))?)?")
_FLOAT_DIGITS = 17  # further ones do not change what a parser reads
_MOST_ZEROS = 3  # after an integer's point


class Numeral(NamedTuple):
    """A JSON number, or the start of one. A part that has not begun is None."""

    sign: int
    whole: str | None
    fraction: str | None
    exponent: str | None

    @classmethod
    def parse(cls, text: str) -> "Numeral | None":
        match = _PREFIX.fullmatch(text)
        return cls(-1 if match[1] else 1, match[2], match[3], match[4]) if match else None

    @property
    def digits(self) -> str:
        """The number without its sign and its exponent."""
        return f"{self.whole}.{self.fraction or 0}"

    def value(self) -> Fraction | None:
        """What a JSON parser reads. None if it is unfinished, or beyond a float's range."""
        if self.whole is None or self.fraction == "" or self.exponent in ("", "+", "-"):
            return None
        if self.fraction is None and self.exponent is None:
            return Fraction(self.sign * int(self.whole))
        return self.scaled(int(self.exponent or 0))

    def scaled(self, exponent: int) -> Fraction | None:
        """The value with this exponent, or None if that is beyond a float's range."""
        number = self.sign * float(f"{self.digits}e{exponent}")
        return exact(number) if math.isfinite(number) else None


def exact(number: float) -> Fraction:
    """The decimal that was written for a float, so that 19.99 is a multiple of 0.01."""
    return Fraction(repr(number))


class Numbers:
    """The numbers that are within bounds, multiples of a step and among some constants."""

    def __init__(
        self, low: Fraction, high: Fraction, step: Fraction | None, constants: Iterable[Fraction] | None
    ) -> None:
        """Both bounds are inclusive. With a `step`, only its multiples count."""
        self._low = low
        self._high = high
        self._step = step
        self._constants: list[Fraction] | None = None
        self.is_integer = step is not None and step.denominator == 1  # whether the schema says so
        self.has_only_integers = self.is_integer
        if constants is not None:
            self._constants = sorted(filter(self.contains, set(constants)))
            self.has_only_integers = all(constant.denominator == 1 for constant in self._constants)
            self._low = min(self._constants, default=low)
            self._high = max(self._constants, default=high)

    def contains(self, value: object) -> bool:
        if not (isinstance(value, Fraction) and self._low <= value <= self._high):
            return False
        if self._constants is not None:
            return bool(self._constants) and self._constants[bisect.bisect_left(self._constants, value)] == value
        return not (self._step and value % self._step)

    def has_value(self, excluded: Collection[object]) -> bool:
        """Whether it has a number that is not among `excluded`."""
        return any(self._has_magnitude(sign, Fraction(0), 2 * LARGEST, excluded) for sign in (1, -1))

    def continues(self, numeral: Numeral, excluded: Collection[object], *, plainly: bool = False) -> bool:
        """Whether `numeral` is the start of a number that is not `excluded`. `plainly` rules out an exponent."""
        if numeral.whole is None:
            return self._has_magnitude(numeral.sign, Fraction(0), 2 * LARGEST, excluded)
        if numeral.exponent is not None:
            return not plainly and self.first_exponent(numeral, excluded) is not None
        fraction = numeral.fraction or ""
        if self.has_only_integers and numeral.fraction is not None:
            # An integer has only zeros after its point. Otherwise a model that means 3.7 would be led on to 3.7e1.
            has_only_zeros = not fraction.strip("0") and len(fraction) <= _MOST_ZEROS
            return has_only_zeros and self._allows(numeral.scaled(0), excluded)

        # Only the scientific form, with one digit before the point, counts on an exponent that is still to come.
        is_scientific = len(numeral.whole) == 1 and numeral.whole != "0" and not (plainly or self.has_only_integers)
        if fraction and len((numeral.whole + fraction).lstrip("0")) >= _FLOAT_DIGITS:
            if self._allows(numeral.scaled(0), excluded):
                return True
            return is_scientific and self.first_exponent(numeral, excluded) is not None
        return self._has_longer(numeral, excluded, is_scientific)

    def _has_longer(self, numeral: Numeral, excluded: Collection[object], is_scientific: bool) -> bool:
        """Whether further digits, and an exponent if `is_scientific`, can make `numeral` one of its numbers."""
        begin = Fraction(numeral.digits)
        end = begin + Fraction(1, 10 ** len(numeral.fraction or ""))
        may_lengthen = numeral.fraction is None and numeral.whole != "0"
        for exponent in self._exponents(numeral):
            # Any digits are a multiple of the step once the exponent is large enough, which would allow them all.
            may_scale = is_scientific and not (exponent > 0 and self._step)
            if exponent == 0 or may_scale or (exponent > 0 and may_lengthen):
                scale = Fraction(10) ** exponent
                if self._has_magnitude(numeral.sign, begin * scale, end * scale, excluded):
                    return True
        return False

    def first_exponent(self, numeral: Numeral, excluded: Collection[object]) -> str | None:
        """The exponent nearest to 0 that finishes `numeral` as one of its numbers, if there is one."""
        written = numeral.exponent or ""
        for exponent in self._exponents(numeral):
            signs = ["", "+"] if exponent >= 0 else []
            if exponent <= 0:
                signs.append("-")
            spellings = (f"{sign}{abs(exponent):0{width}}" for width in (1, 2, 3) for sign in signs)
            spelling = next((text for text in spellings if text.startswith(written)), None)
            if spelling and self._allows(numeral.scaled(exponent), excluded):
                return spelling
        return None

    def _allows(self, value: Fraction | None, excluded: Collection[object]) -> bool:
        return self.contains(value) and value not in excluded

    def _exponents(self, numeral: Numeral) -> Iterator[int]:
        """The powers of ten that could bring a numeral within the bounds, those nearest to 0 first."""
        yield 0
        low, high = self._magnitudes(numeral.sign)
        magnitude = Fraction(numeral.digits)
        if magnitude and high > 0:
            least = math.floor(_log10(max(low, self._step or _SMALLEST) / magnitude)) - 1
            most = math.ceil(_log10(high / magnitude))
            yield from sorted(filter(None, range(least, most + 1)), key=abs)

    def _magnitudes(self, sign: int) -> tuple[Fraction, Fraction]:
        """The bounds on a number's magnitude, given its sign."""
        return (self._low, self._high) if sign > 0 else (-self._high, -self._low)

    def _has_magnitude(self, sign: int, begin: Fraction, end: Fraction, excluded: Collection[object]) -> bool:
        """Whether a number of this sign that is not `excluded` has a magnitude in [`begin`, `end`)."""
        low, high = self._magnitudes(sign)
        first = max(begin, low)
        last = min(end, high)
        candidates: Iterable[Fraction]
        if self._constants is not None:
            bottom, top = (first, last) if sign > 0 else (-last, -first)
            indices = range(bisect.bisect_left(self._constants, bottom), bisect.bisect_right(self._constants, top))
            candidates = (sign * self._constants[index] for index in indices)
        elif self._step:
            fewest = math.ceil(first / self._step)
            most = math.floor(last / self._step)
            if most - fewest > len(excluded):
                return True
            candidates = (count * self._step for count in range(fewest, most + 1))
        elif first < last:
            return True
        else:
            candidates = [first] if first == last else []
        return any(magnitude < end and sign * magnitude not in excluded for magnitude in candidates)


def _log10(number: Fraction) -> float:
    """The logarithm of a number that may lie beyond a float's range."""
    return math.log10(number.numerator) - math.log10(number.denominator)
