"""Runs the converter in a child process, so that torch and its gigabytes never stay in an app."""

import dataclasses
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from litert_executor.bundle.options import ConvertOptions
from litert_executor.child import command, environment
from litert_executor.errors import ConversionError, OptionError
from litert_executor.store import storage

_LOGGER = logging.getLogger(__name__)
CHECKPOINT_FILES = ("*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors", "adapter_model.safetensors")
ADAPTER_CONFIG, NAMED_TEMPLATES = "adapter_config.json", "additional_chat_templates"
CONFIGS = ("config.json", ADAPTER_CONFIG)  # a checkpoint or a LoRA has one of them
_CONVERTER_PACKAGES = ("torch", "litert_torch", "transformers")


def convert_checkpoint(source: str, output: Path, options: ConvertOptions) -> None:
    """Converts a checkpoint folder or a hub name."""
    run_job("convert", "Converting", source, output, dataclasses.asdict(options))


def compile_bundle(source: Path, output: Path, soc: str, shares_weights: bool) -> None:
    shared_from = os.path.relpath(source, output.absolute().parent) if shares_weights else None
    run_job("compile", "Compiling", str(source), output, {"soc": soc, "shared_from": shared_from})


def missing_packages() -> list[str]:
    """Those that converting needs."""
    return [name for name in _CONVERTER_PACKAGES if importlib.util.find_spec(name) is None]


def run_job(job: str, title: str, source: str, output: Path, settings: Mapping[str, object]) -> None:
    """Runs one of the jobs in `converters.__main__`. `output` is replaced only by a whole file."""
    if job != "compile" and (missing := missing_packages()):
        doubt = (
            ""
            if Path(source).is_absolute()
            else f"There is no file or folder {source}, so it is taken for a hub name. "
        )
        raise ConversionError(
            f"{doubt}{title} {source} needs {', '.join(missing)}. Install litert-executor with its [convert] extra. "
            "Running a .litertlm bundle needs none of them.",
            source=source,
        )
    if output.exists() and not output.is_file():
        raise OptionError(f"{output} is not a file. Give the name of the file to write.", option="output")
    if output.exists() and output.absolute().parent.resolve() == Path(source) and _is_checkpoint_file(output):
        raise OptionError(
            f"-o would replace {output}, which is part of the checkpoint. Choose another name.", option="output"
        )
    with storage.explaining_failure(output), storage.replacing(output) as partial:
        arguments = [job, source, str(partial.absolute()), json.dumps(settings)]
        _run_converter(arguments, f"{title} {Path(source).name}", source, partial.parent)


def _is_checkpoint_file(path: Path) -> bool:
    index = path.with_name("model.safetensors.index.json")  # it may give shards any name
    return any(map(path.match, CHECKPOINT_FILES)) or (
        index.is_file() and json.dumps(path.name).encode() in index.read_bytes()
    )


def _run_converter(arguments: Sequence[str], title: str, source: str, scratch: Path) -> None:
    verbose = _LOGGER.isEnabledFor(logging.DEBUG)
    with (
        tempfile.TemporaryFile(dir=scratch) as log,
        subprocess.Popen(
            command("converters", arguments),
            stdin=subprocess.PIPE,  # the child ends when this closes, so it never outlives us
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
            env=environment(),
        ) as child,
    ):
        assert child.stdout is not None
        try:
            _follow(title, source, child.stdout)
            status = child.wait()
        finally:
            child.kill()
        if status < 0:
            raise ConversionError(
                f"The converter was killed ({signal.strsignal(-status)}). "
                "Check that there is enough memory and disk space, and try again.",
                source=source,
            )
        if status:
            log.seek(0)
            last_lines = b"".join(log.readlines()[-3:]).decode(errors="replace").strip()
            raise ConversionError(
                "The converter failed. Check that there is enough memory and disk space; "
                f"the command's --verbose shows its whole log, which ends:\n{last_lines}",
                source=source,
            )


def _follow(title: str, source: str, reports: Iterable[bytes]) -> None:
    """Shows the child's progress on stderr, and raises the error that it reports."""
    from tqdm import tqdm  # not needed to load a bundle

    done = threading.Event()
    with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False) as bar:

        def keep_clock_running() -> None:
            while not done.wait(1):
                bar.refresh()

        if sys.stderr and sys.stderr.isatty():
            threading.Thread(target=keep_clock_running, daemon=True).start()
        try:
            for report in map(json.loads, reports):
                if "errno" in report:
                    raise OSError(report["errno"], report["error"])
                if "error" in report:
                    raise ConversionError(report["error"], source=source)
                if "warning" in report:
                    bar.clear()
                    _LOGGER.warning("%s", report["warning"])
                elif "note" in report:
                    bar.write(report["note"], file=sys.stderr)
                else:
                    bar.set_description_str(f"{title}: {report['progress']}")
        finally:
            done.set()
