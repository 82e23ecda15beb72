"""What a bundle is converted with. It needs no torch, so a bad option is refused before the converter starts."""

import dataclasses
from collections.abc import Iterable

from drafters.errors import Error
from litert_executor import checks
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.stock_limits import stock_prefill_rows
from litert_executor.checks import option

QUANTIZATIONS = ("none", "int8", "int4")
_MAX_CONTEXT = 131_072
_MAX_ROWS = 2_048
_MAX_SIGNATURES = 100  # a flatbuffer holds only so many tables
# Few shapes by default: each signature adds to the load time and the memory (docs/performance.md).
_WIDTHS = (4, 16)
_PREFILL_LENGTHS = (16, 64)
_CACHE_SIZES = (384, *(1024 << step for step in range(7)))


@dataclasses.dataclass(frozen=True)
class ConvertOptions:
    """Once made, the three lists are filled in, sorted and free of repeats."""

    quantize: str = option("int8", "none, int8 or int4 (default: int8)")
    context: int = option(2048, "the most tokens in the cache (default: 2048)")
    widths: tuple[int, ...] = option((), "rows of the verify passes (default: 4,16)")
    prefill_lengths: tuple[int, ...] = option((), "rows of the prefill passes (default: 16,64)")
    cache_sizes: tuple[int, ...] = option(
        (), "slots of the caches; the context is always one (default: 384,1024,2048,...)"
    )
    mtp: str | None = option(
        None, "a head from train-drafter, or none (default: the head that ships for this checkpoint, if one does)"
    )

    def __post_init__(self) -> None:
        if self.quantize not in QUANTIZATIONS:
            raise Error(f"--quantize must be one of {', '.join(QUANTIZATIONS)}, not {self.quantize!r}.")
        context = checks.whole_number("--context", self.context, 16, _MAX_CONTEXT)
        most_rows = min(context, _MAX_ROWS)
        filled = {
            # One row is the decode signature, which every bundle has.
            "widths": self._sizes("widths", _WIDTHS, most_rows) - {1},
            "prefill_lengths": self._sizes("prefill_lengths", _PREFILL_LENGTHS, most_rows),
            "cache_sizes": self._sizes("cache_sizes", _CACHE_SIZES, context) | {context},
        }
        if not filled["widths"]:
            raise Error("--widths needs a width above 1, such as 4. Every bundle has one row already.")
        for name, sizes in filled.items():
            object.__setattr__(self, name, tuple(sorted(sizes)))
        if (count := len(self.shapes(head_size=0))) > _MAX_SIGNATURES:
            raise Error(
                f"These options make {count} signatures, and the limit is {_MAX_SIGNATURES}. "
                "Give fewer --widths, --prefill-lengths or --cache-sizes."
            )

    def shapes(self, head_size: int) -> list[Shape]:
        """Every signature of the main model. The first is the prefill for stock LiteRT-LM."""
        passes = [(Role.DECODE, 1)]
        passes += [(Role.VERIFY, width) for width in self.widths]
        passes += [(Role.CHUNK, length) for length in self.prefill_lengths]
        ours = [Shape(role, rows, slots) for slots in reversed(self.cache_sizes) for role, rows in passes]
        stock_rows = stock_prefill_rows(self.prefill_lengths[-1], self.context, head_size)
        return [Shape(Role.PREFILL, stock_rows, self.context), *ours]

    def stock_passes(self, head_size: int) -> list[tuple[Role, int]]:
        """The role and the rows of the three signatures that stock runs, all on the largest cache."""
        return [(Role.PREFILL, self.shapes(head_size)[0].rows), (Role.DECODE, 1), (Role.VERIFY, self.widths[0])]

    def _sizes(self, name: str, defaults: Iterable[int], high: int) -> set[int]:
        given, flag = getattr(self, name), f"--{name.replace('_', '-')}"
        if not isinstance(given, Iterable):
            raise Error(f"{flag} must be a list of whole numbers, not {given!r}.")
        what = f"With a context of {self.context:,}, each of {flag}"
        return {checks.whole_number(what, size, 1, high) for size in given} or {min(size, high) for size in defaults}
