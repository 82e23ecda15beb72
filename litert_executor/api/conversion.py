"""`convert`, for Python and for the command, and the child process that does the work.

The converter runs in a process of its own, so that torch and its gigabytes never stay in an app.
"""

import contextlib
import dataclasses
import difflib
import importlib.util
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from litert_executor import checks, child
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import ConvertOptions, flag
from litert_executor.errors import ConversionError, OptionError
from litert_executor.store import gguf_names, storage

BUNDLE_SUFFIX = ".litertlm"
CHECKPOINT_FILES = ("*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors", "adapter_model.safetensors")
ADAPTER_CONFIG = "adapter_config.json"
NAMED_TEMPLATES = "additional_chat_templates"  # a checkpoint's subfolder
CONFIGS = ("config.json", ADAPTER_CONFIG)  # a checkpoint or a LoRA has one of them
_LOGGER = logging.getLogger(__name__)
_CONVERTER_PACKAGES = ("torch", "litert_torch", "transformers", "gguf")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]+")  # unlike the end of a version, such as Qwen2.5
_Path = str | os.PathLike[str]


def convert(
    source: _Path,
    output: _Path,
    *,
    quantize: str = ConvertOptions.quantize,
    context: int | None = None,
    revision: str | None = None,
    widths: Iterable[int] = (),
    prefill_lengths: Iterable[int] = (),
    cache_sizes: Iterable[int] = (),
    mtp: _Path | None = None,
    calibration: _Path | None = None,
    allow_inaccurate: bool = False,
    text_only: bool = False,
    requantize: bool = False,
    int8_cache: bool = False,
    windows: int = 1,
) -> Path:
    """Converts a checkpoint, a GGUF file or a LoRA, by its path or its hub name, and returns the path of the bundle.

    The options are those of `litert-executor convert`. With `mtp`, `source` may be a bundle, whose head is changed.
    """
    options: dict[str, Any] = {
        "quantize": quantize,
        "context": context,
        "revision": revision,
        "mtp": mtp,
        "calibration": calibration,
        "widths": widths,
        "prefill_lengths": prefill_lengths,
        "cache_sizes": cache_sizes,
        "allow_inaccurate": allow_inaccurate,
        "text_only": text_only,
        "requantize": requantize,
        "int8_cache": int8_cache,
        "windows": windows,
    }
    # A bundle's options cannot be changed, so it matters which were given. `!=` would fail on a numpy array.
    given = {name: value for name, value in options.items() if repr(value) != repr(getattr(ConvertOptions, name))}
    return convert_with(source, output, given)


def convert_with(source: _Path, output: _Path, given: dict[str, Any]) -> Path:
    """Converts a checkpoint, or changes a bundle's head. `given` has only the options that the caller set."""
    output = checks.path("--output", output)
    given = dict(given)
    if given.get("mtp", "none") != "none":
        head = checks.path("--mtp", given["mtp"])
        checks.not_replaced(head, output)
        given["mtp"] = str(head.absolute() if head == Path("none") else head)  # a file of that name is still a head
    if "calibration" in given:
        calibration = checks.path("--calibration", given["calibration"]).absolute()
        checks.not_replaced(calibration, output)
        given["calibration"] = str(calibration)

    if is_bundle(checks.path("The source", source)):
        bundle = Bundle.open(source)
        fixed = [name for name in given if name not in ("mtp", "calibration")]
        if fixed:
            raise OptionError(
                f"{', '.join(map(flag, fixed))} cannot be changed in a bundle. Convert its checkpoint again.",
                option=fixed[0],
            )
        run_job("replace-head", "Changing the head of", str(bundle.path), output, given)
    else:
        options = ConvertOptions(**given)
        convert_checkpoint(checkpoint_source(source, options.revision), output, options)
    return output


# These look at names through os.path, because Path's methods raise on one that is too long, or not ours to see.


def is_bundle(path: Path) -> bool:
    """Whether a path is meant as a bundle: it is a file but no GGUF, or it does not exist and has a bundle's suffix."""
    if os.path.isdir(path) or is_gguf(path):  # noqa: PTH112
        return False
    return os.path.exists(path) or path.suffix == BUNDLE_SUFFIX  # noqa: PTH110


def is_gguf(path: Path) -> bool:
    """Whether a file is meant as a GGUF file: by its suffix, or else by its first bytes, as Ollama's have no suffix."""
    if not os.path.isfile(path) or path.suffix == BUNDLE_SUFFIX:  # noqa: PTH113
        return False
    if path.suffix.lower() == gguf_names.SUFFIX:
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(gguf_names.MAGIC)) == gguf_names.MAGIC
    return False


def is_hub_name(name: str) -> bool:
    """Whether a name that is no file is OWNER/REPOSITORY, and not a mistyped file in a folder here."""
    path = Path(name)
    looks_like_file = _FILE_SUFFIX.fullmatch(path.suffix) and os.path.isdir(path.parent)  # noqa: PTH112
    return bool(_HUB_NAME.fullmatch(name)) and not looks_like_file


def checkpoint_source(model: _Path, revision: str | None = None) -> str:
    """The full path of a checkpoint folder or a GGUF file, or a hub name as it is."""
    path = checks.path("The checkpoint", model)
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if is_folder or is_gguf(path):
        if revision is not None:
            raise OptionError(
                f"{path} is a {'folder' if is_folder else 'file'}, and only a hub name has revisions. "
                "Leave the revision out.",
                option="revision",
            )
        file = _gguf_in(path) if is_folder else path
        # A link keeps its own name, by which the other parts of a split file are found, as in the hub's cache.
        return str(file.parent.resolve() / file.name if file else path.resolve())
    if os.path.exists(path):  # noqa: PTH110
        raise OptionError(f"{path} is a file. Give a checkpoint's folder, a GGUF file or a hub name.", option="model")
    if not (isinstance(model, str) and (is_hub_name(model) or _is_gguf_on_hub(model))):
        raise OptionError(f"{path} does not exist: there is no such file or folder. {_advice(path)}", option="model")
    return model


def _gguf_in(folder: Path) -> Path | None:
    """The one GGUF file of a folder that has no other weights."""
    with contextlib.suppress(OSError):  # whoever reads it as a checkpoint will say what is wrong
        name = gguf_names.model_among((path.name for path in folder.iterdir()), str(folder))
        return folder / name if name else None
    return None


def _is_gguf_on_hub(name: str) -> bool:
    """Whether a name that is no file is OWNER/NAME:TYPE, or is OWNER/NAME/FILE and not a mistyped path."""
    named = gguf_names.HUB_FILE.fullmatch(name)
    return not os.path.exists(named["owner"]) if named else bool(gguf_names.HUB_TYPE.fullmatch(name))  # noqa: PTH110


def _advice(missing: Path) -> str:
    with contextlib.suppress(OSError):
        neighbours = [path.name for path in missing.parent.iterdir()]
        similar = difflib.get_close_matches(missing.name, neighbours, n=1, cutoff=0.8)
        if similar:
            return f"Did you mean {missing.with_name(similar[0])}?"
    return "Check the path, or give a hub name as OWNER/NAME."


def convert_checkpoint(source: str, output: Path, options: ConvertOptions) -> None:
    """Converts what `checkpoint_source` has returned."""
    run_job("convert", "Converting", source, output, dataclasses.asdict(options))


def compile_bundle(source: Path, output: Path, soc: str, shares_weights: bool) -> None:
    shared_from = os.path.relpath(source, output.absolute().parent) if shares_weights else None
    run_job("compile", "Compiling", str(source), output, {"soc": soc, "shared_from": shared_from})


def missing_packages() -> list[str]:
    """The packages that converting needs, and that are not installed."""
    return [name for name in _CONVERTER_PACKAGES if importlib.util.find_spec(name) is None]


def run_job(job: str, title: str, source: str, output: Path, settings: Mapping[str, object]) -> None:
    """Runs one of the jobs in `converters.__main__`. `output` is replaced atomically, and only if it succeeds."""
    missing = missing_packages() if job != "compile" else []
    if missing:
        message = (
            f"{title} {source} needs {', '.join(missing)}. Install litert-executor with its [convert] extra. "
            "Running a .litertlm bundle needs none of them."
        )
        if not Path(source).is_absolute():
            message = f"There is no file or folder {source}, so it is taken for a hub name. {message}"
        raise ConversionError(message, source=source)
    if output.exists() and not output.is_file():
        raise OptionError(f"{output} is not a file. Give the name of the file to write.", option="output")
    if output.exists() and _is_part_of(output, Path(source)):
        raise OptionError(
            f"-o would replace {output}, which is part of the checkpoint. Choose another name.", option="output"
        )
    with storage.explaining_failure(output), storage.replacing(output) as partial:
        arguments = [job, source, str(partial.absolute()), json.dumps(settings)]
        _run_converter(arguments, f"{title} {Path(source).name}", source, partial.parent)


def _is_part_of(path: Path, checkpoint: Path) -> bool:
    if is_gguf(checkpoint):
        parts = map(checkpoint.with_name, gguf_names.parts_of(checkpoint.name))
        return any(part.exists() and part.samefile(path) for part in parts)
    if path.absolute().parent.resolve() != checkpoint:
        return False
    index = path.with_name("model.safetensors.index.json")  # it may give shards any name
    is_shard = index.is_file() and json.dumps(path.name).encode() in index.read_bytes()
    return is_shard or any(map(path.match, CHECKPOINT_FILES))


def _run_converter(arguments: Sequence[str], title: str, source: str, scratch: Path) -> None:
    verbose = _LOGGER.isEnabledFor(logging.DEBUG)
    with (
        tempfile.TemporaryFile(dir=scratch) as log,
        subprocess.Popen(
            child.command("converters", arguments),
            stdin=subprocess.PIPE,  # the child ends when this closes, so it never outlives us
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
            env=child.environment(),
        ) as process,
    ):
        assert process.stdout is not None
        try:
            _show_reports(title, source, process.stdout)
            status = process.wait()
        finally:
            process.kill()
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


def _show_reports(title: str, source: str, reports: Iterable[bytes]) -> None:
    """Shows the child's reports, which are JSON lines, on stderr. It raises any error among them."""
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
