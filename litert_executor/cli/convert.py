"""Convert a Hugging Face checkpoint or a GGUF file into a bundle, or change a bundle's MTP head."""

import argparse
import sys

from litert_executor.api.conversion import convert_with
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import ConvertOptions
from litert_executor.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint, a GGUF file or a LoRA, by its path or its hub name; with --mtp, also a bundle",
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the .litertlm file to write or replace")
    flags.add_options(parser, ConvertOptions)


def run(arguments: argparse.Namespace) -> None:
    output = convert_with(arguments.source, arguments.output, flags.given_options(arguments, ConvertOptions))
    head_note = "an" if Bundle.open(output).has_head else "no"
    print(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB), with {head_note} MTP head.", file=sys.stderr)
