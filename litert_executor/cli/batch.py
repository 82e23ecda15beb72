"""`generate --batch`: answers a file of prompts, in order, and resumes a run that was cut short.

The output file is the only state. Each answer records its origin, as hashes of the model, the options and its prompt.
A file is resumed only if every answer in it has the origin that this run would give it, and is never replaced.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from litert_executor import checks
from litert_executor.cli import flags
from litert_executor.cli.terminal import counted
from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Result
from litert_executor.errors import Error
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.store import prompt_files, storage
from litert_executor.text.image_parts import image_parts
from litert_executor.text.options import PromptOptions

_KEYS = ("prompt", "messages", "id")
_MAX_ANSWER_BYTES = 256 << 20  # above a whole context with logprobs; -o may name any file, which need have no lines
_MISMATCHES = {
    "prompt": "another prompt",
    "options": "other options",
    "model": "another model, context or accelerator",
}
_LOG_INTERVAL = 10.0  # seconds between progress lines where stderr is not a terminal

Origin = dict[str, str]  # hashes, by the keys of _MISMATCHES


class _Line(NamedTuple):
    """One checked line of the prompts file."""

    number: int
    prompt: Any  # a string or a list of messages
    passed_on: dict[str, Any]  # its "id", if it has one
    images: list[str]  # the digests of those that it names

    def origin(self, run_origin: Origin) -> Origin:
        return {"prompt": _hash([self.prompt, self.passed_on, *self.images]), **run_origin}


class _Prompts:
    """The checked prompts, in a temporary file.

    They are read several times, and that way they take no memory, may come from a pipe, and cannot change meanwhile.
    """

    def __init__(self, name: str, options: GenerateOptions, spool: IO[str]) -> None:
        self.label = prompt_files.label_of(name)
        self.count = 0
        self._spool = spool
        for number, row in prompt_files.json_lines(prompt_files.read_lines(name), self.label):
            with self.naming_line(number):
                print(json.dumps(_checked_line(number, row, options)), file=spool)
            self.count += 1

    def lines(self, start: int = 0) -> Iterator[_Line]:
        """The prompts from the one at index `start`. Only the newest iterator may be used."""
        self._spool.seek(0)
        return (_Line(*json.loads(text)) for text in itertools.islice(self._spool, start, None))

    @contextlib.contextmanager
    def naming_line(self, number: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"Line {number} of {self.label} cannot be run. {error}") from None


def run(arguments: argparse.Namespace, given: dict[str, Any]) -> None:
    """`given` are the options that the flags set."""
    path = _output_path(arguments)
    options = GenerateOptions.of(given)
    origin = {"options": _hash(sorted(given.items()))}
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
        prompts = _Prompts(arguments.batch, options, spool)
        _count_answers(path, prompts, origin)  # refuses what it can before the model loads

        engine = stack.enter_context(contextlib.closing(flags.engine_of(arguments)))
        _check_decoding_options(engine, given)
        origin["model"] = _model_hash(engine)
        done, _ = _count_answers(path, prompts, origin)

        # A request that has not started runs nothing, and making it checks its prompt.
        for line in _progress(prompts.lines(done), "Checking", done, prompts.count, delay=1, leave=False):
            with prompts.naming_line(line.number):
                engine.request_for(line.prompt, options)

        stack.enter_context(storage.explaining_failure(path))
        output = stack.enter_context(_locked_for_appending(path))
        done, size = _count_answers(path, prompts, origin)  # another run may have written until we had the lock
        if size < path.stat().st_size:
            output.truncate(size)
        answers = stack.enter_context(contextlib.closing(_generate(engine, options, prompts, done)))
        _write_answers(answers, output, origin, done, prompts.count)


def _output_path(arguments: argparse.Namespace) -> Path:
    if arguments.output in (None, prompt_files.STDIN):
        raise Error("--batch writes its answers to a file, so that it can resume. Give one, as in -o answers.jsonl.")
    if arguments.show_drafts:
        raise Error("--show-drafts colours one answer as it streams, and --batch writes JSON. Leave one of them out.")
    path = checks.path("--output", arguments.output)
    checks.not_replaced(checks.path("--batch", arguments.batch), path)
    storage.check_writable(path)
    return path


def _checked_line(number: int, row: Any, options: GenerateOptions) -> _Line:
    """Checks all that needs no model."""
    if not isinstance(row, dict):
        raise Error(f"It is not a JSON object. Put one object on each line, as in {prompt_files.EXAMPLE_LINE}.")
    for key in row:
        if key not in _KEYS:
            raise Error(
                f'It has the unknown key {key!r:.80}. A line has "prompt" or "messages", and may have "id". '
                "Give options as flags."
            )
    prompt = row.get("prompt")  # a table's empty cell is written as null
    messages = row.get("messages")
    if (prompt is None) == (messages is None):
        raise Error(f'It needs exactly one of "prompt" and "messages", as in {prompt_files.EXAMPLE_LINE}.')
    images = []
    if messages is not None:
        if options.raw:
            raise Error('--raw skips the chat template, which "messages" need. Give a "prompt", or leave --raw out.')
        prompt = flags.checked_chat(messages, "the line")
        images = [part["image"].digest.hex() for part in image_parts(prompt)]
        if images:  # their files are read again when the line is run
            prompt = messages
    elif not isinstance(prompt, str):
        raise Error('Its "prompt" is not a string. Put text in quotes, and a list of messages in "messages".')
    if not prompt:
        raise Error("Its prompt is empty. Give some text.")

    line = _Line(number, prompt, {"id": row["id"]} if "id" in row else {}, images)
    try:
        json.dumps(line, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise Error(r"It has half of a surrogate pair, such as \ud83d, which is no character. Remove that.") from None
    except ValueError:
        raise Error("It has NaN or an infinite number, which JSON does not allow. Write null in its place.") from None
    return line


def _check_decoding_options(engine: Engine, given: dict[str, Any]) -> None:
    """Refuses a flag that the model cannot take with any prompt, so that no line is blamed for it."""
    prompt_options = {field.name for field in dataclasses.fields(PromptOptions)}
    engine.request([0], GenerateOptions.of({name: given[name] for name in given.keys() - prompt_options}))


def _hash(value: object) -> str:
    return storage.short_hash(json.dumps(value))


def _model_hash(engine: Engine) -> str:
    """Stands for the bundle's content, wherever the file lies, and for the settings of the load that change text."""
    executor = engine.executor
    assert isinstance(executor, NpuExecutor)
    checksums = sorted((name, section.checksum) for name, section in executor.bundle.sections.items())
    return _hash([checksums, executor.context, executor.accelerator])


def _count_answers(path: Path, prompts: _Prompts, origin: Origin) -> tuple[int, int]:
    """The number of whole answers in the output file, and their size in bytes. Any other content is refused."""
    count = 0
    size = 0
    if not path.exists():
        return count, size
    lines = prompts.lines()
    with storage.explaining_failure(path), path.open("rb") as file:
        while text := file.readline(_MAX_ANSWER_BYTES):
            line = next(lines, None)
            is_unfinished = not text.endswith(b"\n") and not file.peek(1)
            if is_unfinished and line and _is_torn_answer(text, line):
                break
            obstacle = _obstacle(text, line, origin, prompts.label)
            if obstacle:
                raise Error(
                    f"{path} cannot be resumed, and is left as it is: its line {count + 1} {obstacle}. "
                    "Choose another -o, or delete that file to start anew."
                )
            if not is_unfinished:  # an answer without its line end is written again
                count += 1
                size += len(text)
    return count, size


def _is_torn_answer(text: bytes, line: _Line) -> bool:
    """Whether the text begins as this line's answer would, and stops before the end of its JSON object."""
    opening = json.dumps(line.passed_on | {"text": ""}).removesuffix('"}').encode()
    if not (text.startswith(opening) or opening.startswith(text)):
        return False
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _obstacle(text: bytes, line: _Line | None, origin: Origin, label: str) -> str | None:
    """Why a line of the output file is not this run's answer to `line`. None if it is."""
    try:
        recorded = dict(json.loads(text)["stats"]["origin"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return "is not an answer that --batch wrote"
    if line is None:
        return f"is an answer to a prompt that {label} does not have"
    for part, expected in line.origin(origin).items():
        if recorded.get(part) != expected:
            return f"does not answer line {line.number} of {label} as this command would: it had {_MISMATCHES[part]}"
    return None


@contextlib.contextmanager
def _locked_for_appending(path: Path) -> Iterator[IO[bytes]]:
    """The system drops the lock when the process ends, even by a kill. filelock would empty the file that it locks."""
    with path.open("ab") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"Another run is writing {path}. Wait for it, or choose another -o.") from None
        yield file


def _generate(
    engine: Engine, options: GenerateOptions, prompts: _Prompts, start: int
) -> Generator[tuple[_Line, Result], None, None]:
    """Yields each line from index `start` with its result. The engine reads ahead only as far as it has room."""
    lines, ahead = itertools.tee(prompts.lines(start))
    requests = (engine.request_for(line.prompt, options) for line in ahead)
    with contextlib.closing(readers.results(engine, requests)) as results:
        for line in lines:
            with prompts.naming_line(line.number):
                result = next(results)
            yield line, result


def _write_answers(
    answers: Iterable[tuple[_Line, Result]], output: IO[bytes], origin: Origin, done: int, total: int
) -> None:
    """Appends the answers after the `done` that the file has, and reports on stderr."""
    if done == total:
        print(f"{output.name} already has an answer to every prompt.", file=sys.stderr)
        return
    if done:
        print(f"Resuming {output.name} after {counted(done, 'answer')}.", file=sys.stderr)
    start = time.perf_counter()
    tokens = 0
    cut_short = 0
    try:
        for line, result in _progress(answers, "Answering", done, total):
            answer = line.passed_on | dataclasses.asdict(result)
            answer["stats"]["origin"] = line.origin(origin)
            output.write(f"{json.dumps(answer)}\n".encode())
            output.flush()
            tokens += len(result.tokens)
            cut_short += result.finish_reason != "stop"
    except KeyboardInterrupt:
        print(f"\nStopped. The same command goes on after the answers in {output.name}.", end="", file=sys.stderr)
        raise
    speed = tokens / (time.perf_counter() - start)
    note = f" {cut_short} ended at --max-tokens or at the end of the context." if cut_short else ""
    written = f"{counted(total - done, 'answer')} to {output.name}"
    print(f"Wrote {written}: {counted(tokens, 'token')}, at {speed:.1f} tokens per second.{note}", file=sys.stderr)


def _progress(items: Iterable[Any], title: str, done: int, total: int, **settings: Any) -> Iterable[Any]:
    from tqdm import tqdm  # slow to import

    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL
    return tqdm(items, title, total, initial=done, unit="prompt", mininterval=interval, **settings)
