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
    folder, limit = storage.cache_folder(), cache.limit()
    kept = [entry for entry in cache.entries() if arguments.clear and not cache.remove(entry.path)]
    entries = cache.entries()[::-1]
    total = sum(entry.size for entry in entries)
    if arguments.json:
        rows = [{"name": _name(entry), "bytes": entry.size, "last_used": _time(entry)} for entry in entries]
        flags.print_json({"folder": str(folder), "bytes": total, "limit_bytes": round(limit), "entries": rows})
    else:
        for entry in entries:
            print(f"{entry.size / 1e6:>9,.0f} MB  {_time(entry)}  {_name(entry)}")
        print(f"{folder} holds {total / 1e9:,.2f} GB, of at most {limit / 1e9:g}.")
    if kept:
        raise Error(f"{kept[0].path} cannot be removed. Wait for its conversion to end, or check its rights.")


def _name(entry: cache.Entry) -> str:
    return f"{entry.path.parent.name}/{entry.path.name}"


def _time(entry: cache.Entry) -> str:
    return datetime.datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="minutes")
