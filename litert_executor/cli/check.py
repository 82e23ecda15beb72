"""Record a golden from a trusted run, or compare a bundle with one."""

import argparse
import os
import sys
from pathlib import Path

from litert_executor import checks
from litert_executor.backends.litert.device import check_device_options, create_environment, dispatch_folder
from litert_executor.bundle.bundle import Bundle
from litert_executor.cli import flags
from litert_executor.cli.terminal import quiet_load
from litert_executor.errors import Error
from litert_executor.store import storage

_PATH_FLAGS = ("record", "golden", "junit", "dump", "outputs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a .litertlm file")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--record", metavar="FILE", help="write a golden, if the bundle agrees with itself")
    mode.add_argument("--golden", metavar="FILE", help="compare the bundle with this golden")
    flags.add_device(parser)
    parser.add_argument("--junit", metavar="FILE", help="also write the outcome as JUnit XML")
    parser.add_argument("--tolerance", type=float, metavar="X", help="the relative error (default: by quantization)")
    parser.add_argument(
        "--latency", type=float, metavar="X", help="fail if a pass takes over X times the golden's time"
    )
    parser.add_argument("--dump", metavar="DIR", help="write each signature's raw inputs there, for another device")
    parser.add_argument(
        "--outputs", metavar="DIR", help="also check the raw outputs that the device computed from those"
    )


def run(arguments: argparse.Namespace) -> int:
    from litert_executor.check.suite import CheckOptions, check_bundle  # slow to import

    paths = {
        flag: Path(os.path.realpath(checks.path(f"--{flag}", name)))
        for flag, name in vars(arguments).items()
        if flag in _PATH_FLAGS and name is not None
    }
    check_device_options(arguments.accelerator, arguments.threads)
    options = CheckOptions(
        paths.get("record") or paths["golden"],
        "record" in paths,
        arguments.accelerator,
        arguments.threads,
        arguments.tolerance,
        arguments.latency,
        paths.get("dump"),
        paths.get("outputs"),
    )
    bundle = Bundle.open(arguments.bundle)
    _check_outputs(bundle.path, paths)
    environment = create_environment(dispatch_folder(arguments.dispatch_library, arguments.accelerator))
    with quiet_load(is_verbose=arguments.verbose):
        report = check_bundle(bundle, options, environment)
    print(*report.lines(), sep="\n")
    if "junit" in paths:
        report.write_junit(paths["junit"])
    for name in ("record", "dump"):
        if name in paths:
            print(f"Did not write {paths[name]}." if report.failures else f"Wrote {paths[name]}.", file=sys.stderr)
    return 1 if report.failures else 0


def _check_outputs(bundle: Path, paths: dict[str, Path]) -> None:
    """Refuses a file that cannot be written, or that would replace an input or a bundle."""
    every_path = [bundle.resolve(), *paths.values()]
    if len(set(every_path)) < len(every_path):
        raise Error("The bundle and each flag's file or folder must be different ones. Choose another name.")
    for name in paths.keys() & {"record", "junit"}:
        storage.check_writable(paths[name])
        if paths[name].suffix == ".litertlm":
            raise Error(f"--{name} would replace {paths[name]}, which is named as a bundle. Choose another name.")
