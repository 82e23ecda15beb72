"""Convert a Hugging Face checkpoint into a bundle, or change a bundle's MTP head."""

import argparse
import sys
from pathlib import Path

from drafters.errors import Error
from litert_executor import checks
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import ConvertOptions
from litert_executor.cli import flags
from litert_executor.conversion import convert, run_job
from litert_executor.loading import checkpoint_source, is_bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder or a hub name; with --mtp, also a bundle")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the .litertlm file to write or replace")
    flags.add_options(parser, ConvertOptions)


def run(arguments: argparse.Namespace) -> None:
    given = flags.given_options(arguments, ConvertOptions)
    output = checks.path("--output", arguments.output)
    if given.get("mtp", "none") != "none":
        head = checks.path("--mtp", given["mtp"])
        flags.check_not_replaced(head, output)
        given["mtp"] = str(head if head != Path("none") else head.absolute())
    if "calibration" in given:
        given["calibration"] = str(checks.path("--calibration", given["calibration"]).absolute())
        flags.check_not_replaced(Path(given["calibration"]), output)
    if is_bundle(checks.path("The source", arguments.source)):
        bundle = Bundle.open(arguments.source)
        if fixed := [f"--{name.replace('_', '-')}" for name in given if name not in ("mtp", "calibration")]:
            raise Error(f"{', '.join(fixed)} cannot be changed in a bundle. Convert its checkpoint again.")
        run_job("replace-head", "Changing the head of", str(bundle.path), output, given)
    else:
        options = ConvertOptions(**given)
        convert(checkpoint_source(arguments.source), output, options)
    head_note = "an" if Bundle.open(output).has_head else "no"
    print(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB), with {head_note} MTP head.", file=sys.stderr)
