"""The child process behind `litert-executor convert` and `load`. Its arguments are not a public interface."""

import json
import os
import sys
import threading
from pathlib import Path

from converters.reports import Reports
from converters.source import find_checkpoint
from drafters.errors import Error
from litert_executor.bundle.options import ConvertOptions


def main(source: str, output: str, options: str) -> int:
    # Libraries print to stdout, so the reports get it for themselves.
    reports = Reports(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        folder = find_checkpoint(source, on_download=lambda: reports.step("fetching the checkpoint"))
        reports.step("loading the checkpoint")
        from converters.convert import convert  # takes seconds, so it comes after the quick refusals

        name = folder.name if Path(source).is_absolute() else source
        convert(folder, name, Path(output), ConvertOptions(**json.loads(options)), reports)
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
    if len(sys.argv) != 4:
        sys.exit("Use `litert-executor convert`, which starts this program.")
    sys.exit(main(*sys.argv[1:]))
