"""The options of a conversion. They need no torch, so a bad one is refused before the converter starts."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from litert_executor import checks
from litert_executor.bundle.contract import Role, Shape, litert_lm_prefill_rows
from litert_executor.checks import option
from litert_executor.errors import OptionError

STATIC = ("a16w8", "a16w4")  # the recipes for an NPU, with int16 activations at fixed scales
IN_FOUR_BITS = ("int4", "a16w4")
AUTO = "auto"  # int8, unless the checkpoint has integers that a bundle can keep
QUANTIZATIONS = ("none", "int8", "int4", *STATIC)
MIN_CONTEXT = 16
MAX_CONTEXT = 131_072
MAX_DEFAULT_CONTEXT = 32_768  # on the CPU, where a pass pays only for the tokens in use
MAX_ROWS = 2_048
_GRAPH_CONTEXT = 2_048  # by default, since plain graphs pay for every slot
_MAX_SIGNATURES = 100  # a flatbuffer holds only so many tables
_LITERT_LM_PREFILL = 128  # LiteRT-LM has one prefill length, and pays for all of it with the shortest prompt
# The default smaller caches, which only plain graphs use.
_SHORT_CACHES = (384, 1024)
_LONG_CACHES = (1024, 4096)
_NPU_CACHES = (512, 2048, 8192, 32_768)  # far apart, since its compiler takes long over each signature


class _Rows(NamedTuple):
    widths: tuple[int, ...]
    prefill_lengths: tuple[int, ...]


# The defaults, and then a smaller choice for when those would make too many signatures. Each signature adds to the
# conversion and the load, and an NPU's compiler may store the weights once for each.
CPU_SHAPES = _Rows((4, 8, 16), (16, 64, 256))
_CPU_DEFAULTS = (CPU_SHAPES, _Rows((4, 16), (16, 64)))
_NPU_DEFAULTS = (_Rows((4, 32), (128,)), _Rows((4,), (128,)))


def flag(name: str) -> str:
    """The command line's flag for an option."""
    return f"--{name.replace('_', '-')}"


def _matching(pattern: str, expected: str) -> dict[str, Any]:
    """The settings of `option` for a string that must match a regular expression."""
    return {"pattern": f"^({pattern})$", "expected": expected}


def _sizes(name: str, help_text: str) -> Any:
    """An option that takes any iterable of sizes. Their bounds depend on the context, and are checked later."""

    def parse(value: object) -> tuple[object, ...]:
        if not isinstance(value, Iterable):
            raise checks.invalid(name, value, "a list of whole numbers")
        return tuple(value)

    return option((), help_text, parse=parse)


@dataclasses.dataclass(frozen=True)
class ConvertOptions(checks.Options):
    """The options of `convert`. Once made, the three lists of sizes are filled in, sorted and free of repeats."""

    quantize: str = option(
        AUTO,
        "none, int8, int4 or, for an NPU, a16w8 or a16w4 (default: auto, which keeps a quantized checkpoint's "
        "integers, and otherwise is int8)",
        **_matching("|".join([AUTO, *QUANTIZATIONS]), f"one of {', '.join(QUANTIZATIONS)}"),
    )
    context: int | None = option(
        None,
        "the most tokens in the cache (default: on the CPU the model's own, up to 32768; elsewhere 2048)",
        ge=MIN_CONTEXT,
        le=MAX_CONTEXT,
    )
    widths: tuple[int, ...] = _sizes("widths", "rows of the verify passes (default: 4,8,16; for an NPU, 4,32)")
    prefill_lengths: tuple[int, ...] = _sizes(
        "prefill_lengths", "rows of the prefill passes (default: 16,64,256; for an NPU, 128)"
    )
    cache_sizes: tuple[int, ...] = _sizes(
        "cache_sizes",
        "slots of the plain graphs' smaller caches (default: 384,1024; above a context of 4096, 1024,4096; "
        "for an NPU, 512,2048,8192,32768)",
    )
    mtp: str | None = option(
        None,
        "a head from train-drafter, an EAGLE-3, DFlash or DSpark checkpoint, one of Gemma 4's assistants, or none "
        "(default: the checkpoint's own head, or the one that ships for it)",
    )
    calibration: str | None = option(None, "JSON lines, each with a prompt, to calibrate on (default: built-in text)")
    revision: str | None = option(
        None,
        "for a hub name: a branch, a tag or a commit (default: main)",
        **_matching("[!-~]+", "a branch, a tag or a commit"),
    )
    allow_inaccurate: bool = option(False, "write a quantized bundle even if it is too far from the float model")
    text_only: bool = option(False, "leave out a vision encoder, so that the bundle is smaller and takes no images")
    requantize: bool = option(False, "round a quantized checkpoint again, even if its integers could be kept")
    int8_cache: bool = option(False, "for an NPU, give the KV cache 8 bits and not 16")
    windows: int = option(1, "for an NPU, how many long texts' windows the sliding layers hold, for batches", ge=1)

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except OptionError as error:  # its message starts with the keyword, and ours name the flag
            name = str(error.option)
            raise OptionError(flag(name) + str(error).removeprefix(name), option=name) from None
        if self.allow_inaccurate and self.quantize == "none":
            raise OptionError(
                "--allow-inaccurate is for a quantized bundle. A float one must match transformers, so leave it out.",
                option="allow_inaccurate",
            )
        if self.calibration is not None and self.quantize == "none":
            raise OptionError(
                "--calibration is for a quantized bundle. A float one needs none, so leave it out.",
                option="calibration",
            )
        if self.requantize and self.quantize == "none":
            raise OptionError(
                "--requantize is for a quantized bundle. A float one rounds nothing, so leave it out.",
                option="requantize",
            )
        for name in ("int8_cache", "windows"):
            if getattr(self, name) != getattr(ConvertOptions, name) and self.quantize not in STATIC:
                raise OptionError(
                    f"{flag(name)} is for a16w8 and a16w4. Use one of those, or leave it out.", option=name
                )
        self._fill_sizes()

    @property
    def graph_context(self) -> int:
        """The slots of the plain graphs' largest cache."""
        return self.context or _GRAPH_CONTEXT

    def shapes(self, head_sizes: Collection[int] = (), window: int | None = None) -> list[Shape]:
        """Every signature of the main model. The first is LiteRT-LM's prefill, which depends on the arguments."""
        passes = [(Role.DECODE, 1)]
        passes += [(Role.VERIFY, width) for width in self.widths]
        passes += [(Role.CHUNK, length) for length in self.prefill_lengths]
        ours = [Shape(role, rows, slots) for slots in reversed(self.cache_sizes) for role, rows in passes]

        short_lengths = [length for length in self.prefill_lengths if length <= _LITERT_LM_PREFILL]
        longest = max(short_lengths, default=self.prefill_lengths[0])
        may_double = self.quantize not in STATIC  # an NPU would spill the scores of so many rows
        rows = litert_lm_prefill_rows(longest, self.graph_context, head_sizes, window, may_double=may_double)
        return [Shape(Role.PREFILL, rows, self.graph_context), *ours]

    def _fill_sizes(self) -> None:
        context = self.graph_context
        max_rows = min(context, MAX_ROWS)
        is_for_npu = self.quantize in STATIC
        smaller_caches: Iterable[int] = _SHORT_CACHES if context <= _LONG_CACHES[-1] else _LONG_CACHES
        if is_for_npu:  # a size that is more than half the context would save too little
            smaller_caches = [size for size in _NPU_CACHES if 2 * size <= context]
        for defaults in _NPU_DEFAULTS if is_for_npu else _CPU_DEFAULTS:
            widths = self._given_or("widths", defaults.widths, max_rows) - {1}  # one row is decode, in every bundle
            lengths = self._given_or("prefill_lengths", defaults.prefill_lengths, max_rows)
            caches = self._given_or("cache_sizes", smaller_caches, context) | {context}
            signatures = 1 + (1 + len(widths) + len(lengths)) * len(caches)  # as `shapes` lists them
            if signatures <= _MAX_SIGNATURES:
                break
        if not widths:
            raise OptionError(
                "--widths needs a width above 1, such as 4. Every bundle has one row already.", option="widths"
            )
        if signatures > _MAX_SIGNATURES:
            raise OptionError(
                f"These options make {signatures} signatures, and the limit is {_MAX_SIGNATURES}. "
                "Give fewer --widths, --prefill-lengths or --cache-sizes.",
                option="widths",
            )
        checks.store(
            self,
            widths=tuple(sorted(widths)),
            prefill_lengths=tuple(sorted(lengths)),
            cache_sizes=tuple(sorted(caches)),
        )

    def _given_or(self, name: str, defaults: Iterable[int], high: int) -> set[int]:
        """The sizes that were given for an option, which must be at most `high`, or else the defaults, cut to that."""
        what = f"With a context of {self.graph_context:,}, each of {flag(name)}"
        given = {checks.whole_number(what, size, 1, high) for size in getattr(self, name)}
        return given or {min(size, high) for size in defaults}
