"""Check a bundle, and show its sections and shapes."""

import argparse
import sys
from pathlib import Path
from typing import Any

from litert_executor import checks
from litert_executor.api.loading import language_of
from litert_executor.backends.description import describe
from litert_executor.bundle.bundle import Bundle
from litert_executor.cli import flags
from litert_executor.errors import Error

_LABELS = {  # for the keys that do not explain themselves
    "foreign": "other exporter",
    "runs_in_stock": "runs in LiteRT-LM",
    "stock_obstacle": "why not",
    "stock_caveats": "in LiteRT-LM",
    "cpu_context": "context on CPU",
    "model_context": "model's context",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a .litertlm file")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every tensor's shape")
    parser.add_argument("--extract", metavar="DIR", help="write each graph there as its own .tflite")


def run(arguments: argparse.Namespace) -> None:
    bundle = Bundle.open(arguments.bundle)
    description = describe(bundle)
    if description["foreign"]:  # another exporter's metadata may give stop tokens as text
        language = language_of(bundle)
        description |= {"stop_tokens": sorted(language.stop_tokens), "chat_template": language.template is not None}
    if arguments.extract is not None:
        _extract_graphs(bundle, checks.path("--extract", arguments.extract))
    if arguments.json:
        flags.print_json(description)
    else:
        _print_description(description)


def _extract_graphs(bundle: Bundle, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for section in bundle.graphs():
            target = folder / f"{section}.tflite"
            bundle.extract(section, target)
            print(f"Wrote {target}.", file=sys.stderr)
    except OSError as error:
        raise Error(f"The graphs cannot be written to {folder}: {error.strerror}. Choose another folder.") from None


def _print_description(description: dict[str, Any]) -> None:
    for name, value in description.items():
        if name != "sections" and value not in (None, []):
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(f"{_LABELS.get(name, name.replace('_', ' ')):<18}{shown}")
    for name, section in description["sections"].items():
        shared = f", {section['shared_bytes']:,} of them in the main model too" if section.get("shared_bytes") else ""
        print(f"\n{name}  ({section['bytes']:,} bytes{shared})")
        for signature, ports in section.get("signatures", {}).items():
            size = f"{ports['rows']:>4} rows {ports['slots']:>7} slots" if "rows" in ports else ""
            print(f"  {signature:<30}{size}".rstrip())
