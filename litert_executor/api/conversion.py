"""`convert`, for Python and for the command."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from litert_executor import checks
from litert_executor.api.converter_process import convert_checkpoint, run_job
from litert_executor.api.loading import checkpoint_source, is_bundle
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import ConvertOptions
from litert_executor.errors import OptionError

_Path = str | os.PathLike[str]


def convert(
    source: _Path,
    output: _Path,
    *,
    quantize: str = ConvertOptions.quantize,
    context: int | None = None,
    revision: str | None = None,
    widths: Iterable[int] = (),
    prefill_lengths: Iterable[int] = (),
    cache_sizes: Iterable[int] = (),
    mtp: _Path | None = None,
    calibration: _Path | None = None,
    allow_inaccurate: bool = False,
) -> Path:
    """Converts a checkpoint or a LoRA, by its folder or its hub name, and returns the path of the bundle.

    The options are those of `litert-executor convert`. With `mtp`, `source` may be a bundle, whose head is changed.
    """
    options: dict[str, Any] = {
        "quantize": quantize,
        "context": context,
        "revision": revision,
        "mtp": mtp,
        "calibration": calibration,
    }
    options |= {"widths": widths, "prefill_lengths": prefill_lengths, "cache_sizes": cache_sizes}
    options |= {"allow_inaccurate": allow_inaccurate}
    # A bundle's options cannot be changed, so it matters which were asked for.
    given = {name: value for name, value in options.items() if repr(value) != repr(getattr(ConvertOptions, name))}
    return convert_with(source, output, given)


def convert_with(source: _Path, output: _Path, given: dict[str, Any]) -> Path:
    """Converts a checkpoint, or changes a bundle's head. `given` has only the options that were asked for."""
    output, given = checks.path("--output", output), dict(given)
    if given.get("mtp", "none") != "none":
        head = checks.path("--mtp", given["mtp"])
        checks.not_replaced(head, output)
        given["mtp"] = str(head if head != Path("none") else head.absolute())
    if "calibration" in given:
        given["calibration"] = str(checks.path("--calibration", given["calibration"]).absolute())
        checks.not_replaced(Path(given["calibration"]), output)
    if is_bundle(checks.path("The source", source)):
        bundle = Bundle.open(source)
        if fixed := [f"--{name.replace('_', '-')}" for name in given if name not in ("mtp", "calibration")]:
            raise OptionError(
                f"{', '.join(fixed)} cannot be changed in a bundle. Convert its checkpoint again.",
                option=fixed[0][2:].replace("-", "_"),
            )
        run_job("replace-head", "Changing the head of", str(bundle.path), output, given)
    else:
        options = ConvertOptions(**given)
        convert_checkpoint(checkpoint_source(source, options.revision), output, options)
    return output
