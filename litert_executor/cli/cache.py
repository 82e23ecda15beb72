"""List the cache folder, or clear it."""

import argparse
import datetime
from typing import Any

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
    rows = [_describe(entry) for entry in reversed(cache.entries())]  # the most recently used first
    total = sum(row["bytes"] for row in rows)
    if arguments.json:
        flags.print_json({"folder": str(folder), "bytes": total, "limit_bytes": round(limit), "entries": rows})
    else:
        for row in rows:
            print(f"{row['bytes'] / 1e6:>9,.0f} MB  {row['last_used']}  {row['name']}")
        print(f"{folder} holds {total / 1e9:,.2f} GB, of at most {limit / 1e9:g}.")
    if not_removed:
        raise Error(
            f"{not_removed[0].path} cannot be removed. Wait for its conversion to end, or check its permissions."
        )


def _describe(entry: cache.Entry) -> dict[str, Any]:
    return {
        "name": f"{entry.path.parent.name}/{entry.path.name}",
        "bytes": entry.size,
        "last_used": datetime.datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="minutes"),
    }
