"""List the cache folder, or clear it."""

import argparse
import datetime

from litert_executor.cli import flags
from litert_executor.errors import Error
from litert_executor.store import cache, storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every entry, and list what is left")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    folder = storage.cache_folder()
    limit = cache.limit()
    to_remove = cache.entries() if arguments.clear else []
    not_removed = [entry for entry in to_remove if not cache.remove(entry.path)]
    entries = cache.entries()[::-1]  # the most recently used first
    total = sum(entry.size for entry in entries)
    if arguments.json:
        rows = [{"name": _name(entry), "bytes": entry.size, "last_used": _last_used(entry)} for entry in entries]
        flags.print_json({"folder": str(folder), "bytes": total, "limit_bytes": round(limit), "entries": rows})
    else:
        for entry in entries:
            print(f"{entry.size / 1e6:>9,.0f} MB  {_last_used(entry)}  {_name(entry)}")
        print(f"{folder} holds {total / 1e9:,.2f} GB, of at most {limit / 1e9:g}.")
    if not_removed:
        raise Error(
            f"{not_removed[0].path} cannot be removed. Wait for its conversion to end, or check its permissions."
        )


def _name(entry: cache.Entry) -> str:
    return f"{entry.path.parent.name}/{entry.path.name}"


def _last_used(entry: cache.Entry) -> str:
    return datetime.datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="minutes")
