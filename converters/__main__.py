"""The child process behind `convert`, `train-drafter` and `load`. Its arguments are not a public interface.

Importing torch takes seconds, so each job makes its quick refusals first.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from converters.mtp.head_file import HeadFile, chosen_head
from converters.reports import Reports
from converters.source import find_checkpoint
from drafters.errors import Error
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import ConvertOptions


def _convert(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    options = ConvertOptions(**settings)
    if options.mtp not in (None, "none"):
        HeadFile.read(Path(options.mtp))
    folder = find_checkpoint(source, on_download=lambda: reports.step("fetching the checkpoint"))
    reports.step("loading the checkpoint")
    from converters.convert import convert

    convert(folder, _name(source), output, options, reports)


def _replace_head(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    bundle = Bundle.open(source)
    manifest = bundle.manifest()
    head = chosen_head(settings["mtp"], manifest.source, manifest.fingerprint)
    if settings["mtp"] is None and (head is None or manifest.mtp_tokens is not None):
        raise Error(f"{source} is a bundle already. Give --mtp to add or replace its head, or convert a checkpoint.")
    from converters.convert import replace_head

    replace_head(bundle, head, output, reports)


def _train(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    folder = find_checkpoint(source, on_download=lambda: reports.send(progress="fetching the checkpoint"))
    reports.send(progress="loading the checkpoint")
    from converters.mtp.train import train

    train(folder, _name(source), output, Path(settings["work"]), settings["minutes"], reports)


def _name(source: str) -> str:
    return Path(source).name if Path(source).is_absolute() else source


def main(job: str, source: str, output: str, settings: str) -> int:
    # Libraries print to stdout, so the reports get it for themselves.
    reports = Reports(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        run = {"convert": _convert, "replace-head": _replace_head, "train": _train}[job]
        run(source, Path(output), json.loads(settings), reports)
    except Error as error:
        reports.send(error=str(error))
        return 2
    except OSError as error:
        if error.errno is None:
            raise
        reports.send(error=error.strerror, errno=error.errno)
        return 2
    return 0


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit("Use `litert-executor convert` or `train-drafter`, which start this program.")
    sys.exit(main(*sys.argv[1:]))
