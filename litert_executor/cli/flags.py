"""What the commands share: flags made from an options class, flags that choose a model, and JSON output."""

import argparse
import contextlib
import dataclasses
import json
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any

from litert_executor.api.loading import load_engine
from litert_executor.api.model import Model
from litert_executor.cli.terminal import PrefillBar, quiet_load
from litert_executor.engine.engine import Engine
from litert_executor.engine.prefix_cache import DEFAULT_MEGABYTES
from litert_executor.errors import Error
from litert_executor.store.prompt_files import read_json, read_text
from litert_executor.text.messages import Messages, checked_messages

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _size_list(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 4,16") from None


def _token_bias(text: str) -> tuple[int, float]:
    try:
        token, value = text.split("=")
        return int(token), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a token id and a number, such as 17=-5") from None


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        given = json.loads(text)
        if isinstance(given, dict):
            return given
    raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object, such as {{"date_string": "1 May 2027"}}')


# Options whose flag has another form: argparse's settings, and the function from the flag's value to the option's.
_BY_NAME: dict[str, tuple[dict[str, Any], Callable[[Any], Any]]] = {
    "logit_bias": ({"type": _token_bias, "action": "append", "metavar": "ID=X"}, dict),
    "json_schema": ({"metavar": "FILE"}, read_text),
    "tools": ({"metavar": "FILE"}, read_json),
    "template_options": ({"type": _json_object, "metavar": "JSON"}, dict),
    "regex": ({"metavar": "PATTERN"}, str),
}
_NO_FLAG = {"cancel"}
# argparse's settings for all other options, by their annotation.
_BY_TYPE: dict[object, dict[str, Any]] = {
    bool: {"action": "store_true"},
    bool | None: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    str | None: {"metavar": "FILE"},
    int | None: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    tuple[int, ...]: {"type": _size_list, "metavar": "N,N,..."},
    Sequence[str]: {"action": "append", "metavar": "TEXT"},
    Sequence[str] | None: {"action": "append", "metavar": "TEXT"},
}


def add_options(parser: argparse.ArgumentParser, options: Any, leave_out: Collection[str] = ()) -> None:
    """Adds a flag for each field of an options class: `top_p` becomes `--top-p`."""
    for field in dataclasses.fields(options):
        if field.init and field.name not in {*leave_out, *_NO_FLAG}:
            by_type = _BY_TYPE.get(field.type, {"metavar": "NAME"})
            settings = _BY_NAME[field.name][0] if field.name in _BY_NAME else by_type
            flag = f"--{field.name.replace('_', '-')}"
            parser.add_argument(flag, default=argparse.SUPPRESS, help=field.metadata["help"], **settings)


def given_options(arguments: argparse.Namespace, options: Any) -> dict[str, Any]:
    """The options of that class whose flags were given, as keyword arguments. It reads the files that they name."""
    names = [field.name for field in dataclasses.fields(options) if field.name in arguments]
    given = {name: getattr(arguments, name) for name in names}
    return given | {name: convert(given[name]) for name, (_, convert) in _BY_NAME.items() if name in given}


def checked_chat(given: object, source: str) -> Messages:
    """Checks the messages in a user's file, which `source` names.

    A template may have roles of its own, so it would take a misspelled role for one of those, or drop its message.
    """
    messages = checked_messages(given)
    for number, message in enumerate(messages, start=1):
        role = message["role"]
        meant = unicodedata.normalize("NFKC", role).strip(" .").lower()
        if role not in _ROLES and meant in ("", *_ROLES):
            raise Error(f"Message {number} of {source} has the role {role!r}. Write it as {meant or 'user'!r}.")
    return messages


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a bundle, a checkpoint folder, a GGUF file or a hub name")
    parser.add_argument(
        "--context", type=int, metavar="N", help="the most tokens in a prompt and its answer (default: the model's)"
    )
    parser.add_argument("--quantize", metavar="KIND", help="how to quantize a checkpoint, as in convert")
    add_device(parser)


def add_device(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """`default` describes how the command picks an accelerator itself. Its flag is then None unless it is given."""
    parser.add_argument(
        "--accelerator",
        default=None if default else "cpu",
        metavar="NAME",
        help=f"cpu, gpu, npu or Qualcomm's npu-emulator (default: {default or 'cpu'})",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="for what LiteRT runs on the CPU (default: all cores)")
    parser.add_argument(
        "--dispatch-library", metavar="DIR", help="the folder of the NPU's dispatch library (default: Intel's)"
    )


def engine_of(arguments: argparse.Namespace, cache_megabytes: float = DEFAULT_MEGABYTES) -> Engine:
    """Loads the model that the flags of `add_model` name."""
    converting = {"context": arguments.context, "quantize": arguments.quantize}
    with quiet_load(is_verbose=arguments.verbose):
        return load_engine(
            arguments.model,
            arguments.accelerator,
            arguments.threads,
            dispatch_library=arguments.dispatch_library,
            converting={name: value for name, value in converting.items() if value is not None},
            cache_megabytes=cache_megabytes,
        )


def load_model(arguments: argparse.Namespace, *, shows_prefill: bool = True) -> Model:
    engine = engine_of(arguments)
    engine.on_prefill = PrefillBar() if shows_prefill else None
    return Model(engine)


def print_json(content: object) -> None:
    print(json.dumps(content, default=dataclasses.asdict))
