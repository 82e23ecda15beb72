"""Compile a bundle's main model and drafter for an NPU."""

import argparse
import sys
from typing import Any

from litert_executor import checks
from litert_executor.api.conversion import compile_bundle
from litert_executor.backends import chips
from litert_executor.backends.placement import listed
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.cli import flags
from litert_executor.errors import Error
from litert_executor.graph import outline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a .litertlm file")
    parser.add_argument(
        "--soc", required=True, metavar="NAME", help=f"the chip, such as SM8650; {chips.STAND_IN} is a stand-in"
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the .litertlm file to write or replace")
    parser.add_argument(
        "--no-weight-sharing", action="store_true", help="for Qualcomm: give each signature its own copy of the weights"
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(arguments: argparse.Namespace) -> None:
    chip = chips.Chip.named(arguments.soc)
    bundle = Bundle.open(arguments.bundle)
    output = checks.path("--output", arguments.output)
    checks.not_replaced(bundle.path, output)  # a compiled bundle cannot be compiled for another chip
    if bundle.has_cpu_layout:
        raise Error(f"{bundle.path} is in LiteRT-LM's CPU/GPU layout, which no NPU takes. {REMEDY}")
    if any(map(bundle.weights_of, bundle.graphs())):
        raise Error(f"{bundle.path} keeps its weights in a section of their own, which no compiler reads. {REMEDY}")
    can_share = chip.vendor is chips.QUALCOMM
    if arguments.no_weight_sharing and not can_share:
        raise Error(
            f"Weights are shared only for Qualcomm's chips, not for {chip.name}. Leave --no-weight-sharing out."
        )
    compile_bundle(bundle.path, output, chip.name, can_share and not arguments.no_weight_sharing)

    compiled = Bundle.open(output)
    coverage = _coverage(bundle, compiled)
    traffic = compiled.manifest().traffic or {}
    is_stand_in = chip.name == chips.STAND_IN
    if arguments.json:
        flags.print_json(
            {
                "soc": chip.name,
                "stand_in": is_stand_in,
                "signatures": coverage,
                "memory_traffic": {name: counts["moved"] for name, counts in traffic.items()} or None,
                "spill": {name: counts["spilled"] for name, counts in traffic.items()} or None,
            }
        )
    else:
        _print_coverage(coverage, "the stand-in NPU, which is the CPU" if is_stand_in else chip.name)
        _print_traffic(traffic)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB).", file=sys.stderr)


def _coverage(source: Bundle, compiled: Bundle) -> dict[str, dict[str, Any]]:
    """For each signature, the operations that the NPU took and those left on the CPU, counted by kind."""
    before = outline.coverage(source)
    return {
        name: {"taken": dict(before[name].left - one.left), "left_on_cpu": dict(one.left), "pieces": one.pieces}
        for name, one in outline.coverage(compiled).items()
    }


def _print_coverage(coverage: dict[str, dict[str, Any]], target: str) -> None:
    print(f"Operations taken by {target}:")
    for name, one in coverage.items():
        taken = sum(one["taken"].values())
        left = sum(one["left_on_cpu"].values())
        rest = f"; left on the CPU: {listed(one['left_on_cpu'])}" if left else ""
        print(f"  {name:<30}{taken:>6,} of {taken + left:,}{rest}")
    print(f"Kinds taken: {', '.join(sorted({kind for one in coverage.values() for kind in one['taken']}))}")


def _print_traffic(traffic: dict[str, dict[str, int]]) -> None:
    if traffic:
        print("Memory traffic of one run, by the compiler's own count:")
    for name, one in traffic.items():
        print(f"  {name:<30}{one['moved'] / 1e6:>9,.2f} MB, of which {one['spilled'] / 1e6:,.2f} are spilled")
