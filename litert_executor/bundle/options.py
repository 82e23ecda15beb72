"""What a bundle is converted with. It needs no torch, so a bad option is refused before the converter starts."""

import dataclasses
import re
from collections.abc import Collection, Iterable

from litert_executor import checks
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.litert_lm_limits import litert_lm_prefill_rows
from litert_executor.checks import option
from litert_executor.errors import OptionError

STATIC = ("a16w8", "a16w4")  # the recipes for an NPU, with int16 activations at fixed scales
IN_FOUR_BITS = ("int4", "a16w4")
QUANTIZATIONS = ("none", "int8", "int4", *STATIC)
MIN_CONTEXT, MAX_CONTEXT = 16, 131_072
MAX_DEFAULT_CONTEXT = 32_768  # on the CPU, where a pass pays only for the tokens in use
_GRAPH_CONTEXT = 2_048  # plain graphs pay for every slot
MAX_ROWS = 2_048
_MAX_SIGNATURES = 100  # a flatbuffer holds only so many tables
# The default widths and prefill lengths; the second pair where the first would make too many signatures. Each adds to
# the conversion and the load, and an NPU's compiler may store the weights once for each.
CPU_SHAPES = (4, 8, 16), (16, 64, 256)
_FOR_CPUS = CPU_SHAPES, ((4, 16), (16, 64))
_FOR_NPUS = ((4, 32), (64,)), ((4,), (64,))
_SHORT_CACHES, _LONG_CACHES = (384, 1024), (1024, 4096)  # for plain graphs: fused attention needs only the context
_LITERT_LM_PREFILL = 128  # LiteRT-LM has one prefill length, and pays for all of it with the shortest prompt


@dataclasses.dataclass(frozen=True)
class ConvertOptions:
    """The options of `convert`. Once made, the three lists are filled in, sorted and free of repeats."""

    quantize: str = option("int8", "none, int8, int4 or, for an NPU, a16w8 or a16w4 (default: int8)")
    context: int | None = option(
        None, "the most tokens in the cache (default: on the CPU the model's own, up to 32768; elsewhere 2048)"
    )
    widths: tuple[int, ...] = option((), "rows of the verify passes (default: 4,8,16; for an NPU, 4,32)")
    prefill_lengths: tuple[int, ...] = option((), "rows of the prefill passes (default: 16,64,256; for an NPU, 64)")
    cache_sizes: tuple[int, ...] = option(
        (),
        "slots of the plain graphs' smaller caches (default: 384,1024; above a context of 4096, 1024,4096; "
        "for an NPU, none)",
    )
    mtp: str | None = option(
        None, "a head from train-drafter, a gemma4_assistant checkpoint, or none (default: the head that ships for it)"
    )
    calibration: str | None = option(None, "JSON lines, each with a prompt, to calibrate on (default: built-in text)")
    revision: str | None = option(None, "for a hub name: a branch, a tag or a commit (default: main)")
    allow_inaccurate: bool = option(False, "write a quantized bundle even if it is too far from the float model")

    def __post_init__(self) -> None:
        if self.quantize not in QUANTIZATIONS:
            raise OptionError(
                f"--quantize must be one of {', '.join(QUANTIZATIONS)}, not {self.quantize!r}.", option="quantize"
            )
        if self.context is not None:
            checks.store(self, context=checks.whole_number("--context", self.context, MIN_CONTEXT, MAX_CONTEXT))
        context = self.graph_context
        if checks.switch("allow_inaccurate", self.allow_inaccurate) and self.quantize == "none":
            raise OptionError(
                "--allow-inaccurate is for a quantized bundle. A float one must match transformers, so leave it out.",
                option="allow_inaccurate",
            )
        if self.calibration is not None and self.quantize == "none":
            raise OptionError(
                "--calibration is for a quantized bundle. A float one needs none, so leave it out.",
                option="calibration",
            )
        if self.revision is not None and not (
            isinstance(self.revision, str) and re.fullmatch(r"[!-~]+", self.revision)
        ):
            raise OptionError(
                f"--revision must name a branch, a tag or a commit, not {self.revision!r}.", option="revision"
            )
        most_rows, is_for_npu = min(context, MAX_ROWS), self.quantize in STATIC
        sizes = () if is_for_npu else _SHORT_CACHES if context <= _LONG_CACHES[-1] else _LONG_CACHES
        for widths, lengths in _FOR_NPUS if is_for_npu else _FOR_CPUS:
            filled = {
                # One row is the decode signature, which every bundle has.
                "widths": self._sizes("widths", widths, most_rows) - {1},
                "prefill_lengths": self._sizes("prefill_lengths", lengths, most_rows),
                "cache_sizes": self._sizes("cache_sizes", sizes, context) | {context},
            }
            passes = 1 + len(filled["widths"]) + len(filled["prefill_lengths"])
            if (count := 1 + passes * len(filled["cache_sizes"])) <= _MAX_SIGNATURES:
                break
        if not filled["widths"]:
            raise OptionError(
                "--widths needs a width above 1, such as 4. Every bundle has one row already.", option="widths"
            )
        for name, chosen in filled.items():
            object.__setattr__(self, name, tuple(sorted(chosen)))
        if count > _MAX_SIGNATURES:
            raise OptionError(
                f"These options make {count} signatures, and the limit is {_MAX_SIGNATURES}. "
                "Give fewer --widths, --prefill-lengths or --cache-sizes.",
                option="widths",
            )

    @property
    def graph_context(self) -> int:
        """The slots of the plain graphs' largest cache."""
        return self.context or _GRAPH_CONTEXT

    def shapes(self, head_sizes: Collection[int] = (), window: int | None = None) -> list[Shape]:
        """Every signature of the main model. The first is the prefill for LiteRT-LM, which depends on the arguments."""
        passes = [(Role.DECODE, 1)]
        passes += [(Role.VERIFY, width) for width in self.widths]
        passes += [(Role.CHUNK, length) for length in self.prefill_lengths]
        ours = [Shape(role, rows, slots) for slots in reversed(self.cache_sizes) for role, rows in passes]
        longest = max([self.prefill_lengths[0], *(rows for rows in self.prefill_lengths if rows <= _LITERT_LM_PREFILL)])
        may_double = self.quantize not in STATIC  # an NPU would spill the scores of so many rows
        context = self.graph_context
        litert_lm_rows = litert_lm_prefill_rows(longest, context, head_sizes, window, may_double=may_double)
        return [Shape(Role.PREFILL, litert_lm_rows, context), *ours]

    def _sizes(self, name: str, defaults: Iterable[int], high: int) -> set[int]:
        given, flag = getattr(self, name), f"--{name.replace('_', '-')}"
        if not isinstance(given, Iterable):
            raise OptionError(f"{flag} must be a list of whole numbers, not {given!r}.", option=name)
        what = f"With a context of {self.graph_context:,}, each of {flag}"
        return {checks.whole_number(what, size, 1, high) for size in given} or {min(size, high) for size in defaults}
