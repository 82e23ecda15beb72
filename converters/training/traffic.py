"""What `train-drafter --from` names: a head, and an app's own traffic. This module does not import torch.

Traffic is saved conversations, folders of them, and the answers of `generate --batch`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors

from drafters.head_file import HeadFile, read_head
from litert_executor import checks
from litert_executor.api.saved_conversation import is_saved_conversation, read_history
from litert_executor.errors import Error
from litert_executor.store import prompt_files
from litert_executor.text.messages import Messages
from litert_executor.text.tools import Tools


class Answer(NamedTuple):
    """A line that `generate --batch` wrote."""

    file: str
    line: int
    prompt_tokens: list[int]
    tokens: list[int]
    text: str


class Chat(NamedTuple):
    """A saved conversation."""

    origin: str
    messages: Messages
    tools: Tools | None


Recording = Answer | Chat


def read_sources(names: Sequence[str], output: Path) -> tuple[HeadFile | None, list[Recording]]:
    """The head and the traffic among the values of --from.

    The `output` may replace no traffic. With traffic it may not replace the head either, since a little of it can
    leave a head worse.
    """
    heads: dict[str, HeadFile] = {}
    traffic: list[Recording] = []
    for name in names:
        path = Path(name)
        if path.is_dir():
            traffic += _read_folder(path, output)
        elif is_saved_conversation(path):
            checks.not_replaced(path, output)
            traffic.append(Chat(name, *read_history(path)))
        elif path.is_file() and path.suffix != ".safetensors" and not _is_safetensors(path):
            checks.not_replaced(path, output)
            traffic += _read_answers(name)
        else:
            heads[name] = read_head(name)
    if len(heads) > 1:
        raise Error(f"--from names {len(heads)} heads: {', '.join(heads)}. Give one.")
    for name in heads if traffic else ():
        checks.not_replaced(Path(name), output)
    return next(iter(heads.values()), None), traffic


def _is_safetensors(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except (safetensors.SafetensorError, OSError):
        return False


def _read_folder(folder: Path, output: Path) -> list[Chat]:
    """Every file must be a saved conversation, so that none is passed over unnoticed. Hidden ones do not count."""
    paths = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    if not paths:
        raise Error(f"The folder {folder} has no files. Give --from one with saved conversations.")
    for path in paths:
        checks.not_replaced(path, output)
    return [Chat(str(path), *read_history(path)) for path in paths]


def _read_answers(name: str) -> Iterator[Answer]:
    try:
        for number, row in prompt_files.json_lines(prompt_files.read_lines(name), name):
            match row:
                case {"prompt_tokens": list(prompt), "tokens": list(tokens), "text": str(text)} if all(
                    type(token) is int for token in prompt + tokens
                ):
                    yield Answer(name, number, prompt, tokens, text)
                case _:
                    raise Error(
                        f"Line {number} of {name} is no answer, which has prompt_tokens, tokens and text. A file of "
                        "prompts goes to --prompts."
                    )
    except Error as error:
        raise Error(f"--from takes a head, saved conversations, or what `generate --batch` wrote. {error}") from None
