"""Serve a model through OpenAI's API."""

import argparse
import contextlib
import importlib.util
import os
import sys
from pathlib import Path

from litert_executor import checks
from litert_executor.cli import flags
from litert_executor.engine.prefix_cache import DEFAULT_MEGABYTES
from litert_executor.errors import Error
from litert_executor.server import store

_KEY_VARIABLE = "LITERT_EXECUTOR_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, metavar="N", help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"what clients must send (default: {_KEY_VARIABLE}, or none)")
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="NAME",
        help="let in web pages of this origin; may be repeated",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="let in requests to this host name; may be repeated",
    )
    parser.add_argument(
        "--prefix-cache-mb",
        type=float,
        default=DEFAULT_MEGABYTES,
        metavar="X",
        help="the most memory for the cached tokens of recent and waiting requests (default: %(default)s)",
    )
    parser.add_argument(
        "--store-mb",
        type=float,
        default=store.DEFAULT_MEGABYTES,
        metavar="X",
        help="the most memory for the responses that later requests refer to (default: %(default)s)",
    )
    parser.add_argument(
        "--share-prefixes",
        action="store_true",
        help="reuse any caller's cached tokens, even within a message: faster, but callers can guess others' prompts",
    )
    parser.add_argument(
        "--share-drafts", action="store_true", help="draft from all callers' answers: faster, but timing can show them"
    )


def run(arguments: argparse.Namespace) -> None:
    missing = [name for name in ("starlette", "uvicorn") if importlib.util.find_spec(name) is None]
    if missing:
        raise Error(f"The server needs {' and '.join(missing)}. Install litert-executor with its [serve] extra.")
    from litert_executor.server import access, app, connections

    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    rules = access.AccessRules(key, [arguments.host, *arguments.allow_host], arguments.allow_origin)
    checks.real_number("--prefix-cache-mb", arguments.prefix_cache_mb, 0, 1e9)
    checks.real_number("--store-mb", arguments.store_mb, 0, 1e9)
    port = checks.whole_number("--port", arguments.port, 0, 65535)
    with (
        connections.listen(arguments.host, port) as listener,
        contextlib.closing(flags.engine_of(arguments, arguments.prefix_cache_mb)) as engine,
    ):
        name = Path(arguments.model).stem if Path(arguments.model).is_file() else engine.manifest.source
        if not (key or connections.is_loopback(listener)):
            print(f"Anyone who can reach this address can use the model. Set {_KEY_VARIABLE}.", file=sys.stderr)
        application = app.application(
            engine,
            name,
            rules,
            shares_drafts=arguments.share_drafts,
            shares_prefixes=arguments.share_prefixes,
            store_megabytes=arguments.store_mb,
        )
        connections.serve(application, listener, name)
