"""Train an MTP head for a checkpoint, on text that the model writes itself, or on your app's traffic."""

import argparse
import contextlib
import dataclasses
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from litert_executor import checks
from litert_executor.api.conversion import checkpoint_source, run_job
from litert_executor.backends.litert.device import check_device_options
from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.store.prompt_files import read_prompts, read_text

_MARKER_FILE = "litert-executor-work"  # a work folder with this file is ours, and may be removed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder, a GGUF file or a hub name")
    parser.add_argument("-o", "--output", required=True, metavar="HEAD", help="the .safetensors file to write")
    parser.add_argument("--prompts", metavar="FILE", help="your own prompts, as JSON lines, to fit the head to")
    parser.add_argument(
        "--text", action="append", default=[], metavar="FILE", help="your own text, to ask about; may be repeated"
    )
    parser.add_argument(
        "--from",
        dest="sources",
        action="append",
        default=[],
        metavar="SOURCE",
        help="a head to go on from, as a file or a shipped one's model; or your app's traffic to learn: a saved "
        "conversation, a folder of them, or the answers of generate --batch; may be repeated",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="for the CPU's work (default: all cores)")
    parser.add_argument(
        "--minutes", type=float, default=60.0, metavar="N", help="for writing text and training, in all (default: 60)"
    )


def run(arguments: argparse.Namespace) -> None:
    if checks.real_number("--minutes", arguments.minutes, 0) == 0:
        raise Error("--minutes must be above 0.")
    check_device_options("cpu", arguments.threads)
    output = checks.path("--output", arguments.output)
    try:
        _train(arguments, output)
    except KeyboardInterrupt:
        print(f"\nStopped. {_what_is_kept(output)}", end="", file=sys.stderr)
        raise


def _what_is_kept(output: Path) -> str:
    work = _work_path(output)
    head = f"{output} is as it was" if output.exists() else f"{output} was not written"
    if _has_saved_work(work):
        return f"{head}. The work so far is kept in {work}: the same command goes on from there."
    return f"{head}. No work is kept, since none had been saved yet: the same command starts anew."


def _work_path(output: Path) -> Path:
    return output.absolute().with_name(f"{output.name}.training")


def _has_saved_work(work: Path) -> bool:
    return any(work.glob("*.safetensors"))


def _train(arguments: argparse.Namespace, output: Path) -> None:
    source = checkpoint_source(arguments.source)
    prompts = []
    if arguments.prompts is not None:
        checks.not_replaced(Path(arguments.prompts), output)
        prompts = read_prompts(arguments.prompts)
    texts = [_read_document(name, output) for name in arguments.text]
    sources = [checks.path("--from", name) for name in arguments.sources]
    if output.is_dir():
        raise Error(f"{output} is not a file. Give the name of the head to write, such as head.safetensors.")

    with _work_folder(output) as work:
        with storage.replacing(work / "inputs.json") as partial:
            partial.write_text(json.dumps({"prompts": list(map(dataclasses.asdict, prompts)), "texts": texts}))
        settings = {"work": str(work), "minutes": arguments.minutes, "threads": arguments.threads}
        settings |= {"from": list(map(str, sources)), "head": str(output)}
        run_job("train", "Training for", source, output, settings)
    print(
        f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB). Add it with `litert-executor convert --mtp`.",
        file=sys.stderr,
    )


def _read_document(name: str, output: Path) -> str:
    checks.not_replaced(checks.path("--text", name), output)
    text = read_text(name).strip()
    if not text:
        raise Error(f"{name} holds no text. Leave it out.")
    return text


@contextlib.contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """Locks the folder for a run's state. It outlives a failed run, if there is anything in it to resume from."""
    work = _work_path(output)
    lock = filelock.FileLock(work / "training.lock", timeout=0)
    try:
        work.mkdir(exist_ok=True)
        if any(work.iterdir()) and not (work / _MARKER_FILE).exists():
            raise Error(f"{work} is in the way: training keeps its work there. Move it, or choose another -o.")
        (work / _MARKER_FILE).touch()
        lock.acquire()
    except filelock.Timeout:
        raise Error(f"Another run is training {output}. Wait for it, or choose another -o.") from None
    except OSError as error:
        raise Error(f"{work} cannot be written: {error.strerror}. Use a folder that exists and is writable.") from None
    finished = False
    try:
        yield work
        finished = True
    finally:
        if finished or not _has_saved_work(work):
            shutil.rmtree(work, ignore_errors=True)
        lock.release()
