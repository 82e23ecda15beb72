"""Convert a Hugging Face checkpoint into a bundle."""

import argparse
import sys

from litert_executor import checks
from litert_executor.bundle.options import ConvertOptions
from litert_executor.cli import flags
from litert_executor.conversion import convert
from litert_executor.loading import checkpoint_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder or a hub name")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the .litertlm file to write or replace")
    flags.add_options(parser, ConvertOptions)


def run(arguments: argparse.Namespace) -> None:
    options = ConvertOptions(**flags.given_options(arguments, ConvertOptions))
    output = checks.path("--output", arguments.output)
    convert(checkpoint_source(arguments.source), output, options)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB).", file=sys.stderr)
