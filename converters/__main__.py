"""The child process behind `convert`, `train-drafter`, `compile` and `load`. Its arguments are not a public interface.

Importing torch takes seconds, so each job checks its input first, and only then imports the module that does the work.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from converters.checkpoint.source import Source, find_checkpoint, find_drafter
from converters.reports import Reports
from converters.resources import check_room_to_convert
from converters.training.traffic import read_sources
from drafters.head_file import HeadFile, find_head, shipped_head
from litert_executor.backends.chips import Chip
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.bundle.options import STATIC, ConvertOptions
from litert_executor.errors import Error
from litert_executor.store.prompt_files import read_prompts


def _convert(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    options = ConvertOptions(**settings)
    head = _checked_head(options.mtp)
    prompts = _calibration_prompts(options.calibration)
    files = find_checkpoint(source, lambda: reports.step("fetching the checkpoint"), options.revision)
    check_room_to_convert(files, options.quantize, output.parent)
    reports.step("loading the checkpoint")
    from converters.convert import Job, convert

    convert(files, _model_name(source, files), options, Job(output, head, prompts, reports))


def _replace_head(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    bundle = Bundle.open(source)
    manifest = bundle.manifest()
    choice = settings.get("mtp")
    head = _checked_head(choice)
    if "calibration" in settings and (manifest.quantize not in STATIC or choice == "none"):
        raise Error("In a bundle, --calibration is only for a new head of an a16w8 or a16w4 model. Leave it out.")
    if manifest.from_other_exporter:
        raise Error(f"The bundle {source} is from another exporter, so its head cannot be changed. {REMEDY}")
    if manifest.soc:
        raise Error(f"{source} is compiled. Change the head of the bundle that it was compiled from, and compile that.")
    if choice is None:
        head = shipped_head(manifest.fingerprint)
        if head is None or bundle.has_head:
            raise Error(
                f"{source} is a bundle already. Give --mtp to add or replace its head, or convert a checkpoint."
            )
    from converters.convert import Job, replace_head

    replace_head(bundle, Job(output, head, _calibration_prompts(settings.get("calibration")), reports))


def _compile(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    from converters.packing.compilation import compile_bundle

    compile_bundle(Bundle.open(source), Chip.named(settings["soc"]), settings["shared_from"], output, reports)


def _train(source: str, output: Path, settings: dict[str, Any], reports: Reports) -> None:
    start, traffic = read_sources(settings["from"], Path(settings["head"]))
    files = find_checkpoint(source, lambda: reports.send(progress="fetching the checkpoint"))
    reports.send(progress="loading the checkpoint")
    from converters.training.pipeline import Job, train

    name = _model_name(source, files)
    work = Path(settings["work"])
    train(files, Job(name, output, work, settings["minutes"], start, reports, traffic, settings["threads"]))


_JOBS = {"convert": _convert, "replace-head": _replace_head, "train": _train, "compile": _compile}


def _checked_head(choice: str | None) -> HeadFile | Path | None:
    """What `--mtp` names. A drafter's checkpoint is checked and downloaded now, before the far larger main model."""
    head = find_head(choice)
    return find_drafter(str(head)) if isinstance(head, Path) else head


def _calibration_prompts(path: str | None) -> list[str]:
    return [] if path is None else [prompt.text for prompt in read_prompts(path)]


def _model_name(source: str, files: Source) -> str:
    """The name that bundles and heads record: a hub name, or a folder's or a file's name without its path."""
    return Path(source).name if Path(source).is_absolute() else files.hub_file or source


def main(job: str, source: str, output: str, settings: str) -> int:
    # Libraries print to stdout. The reports keep the pipe to the parent, and all other output goes to stderr.
    reports = Reports(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _JOBS[job](source, Path(output), json.loads(settings), reports)
    except Error as error:
        reports.send(error=str(error))
        return 2
    except OSError as error:
        if error.errno is None:
            raise
        reports.send(error=error.strerror, errno=error.errno)
        return 2
    return 0


def _exit_with_parent() -> None:
    """Waits for stdin to close, which it does however the parent ends."""
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit("Use `litert-executor convert` or `train-drafter`, which start this program.")
    sys.exit(main(*sys.argv[1:]))
