"""What `bench` makes of its results: figures by drafter, and tables of them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from litert_executor.engine.results import Result
from litert_executor.engine.stats import Acceptance

BASELINE = "none"
Figures = dict[str, dict[str, Any]]  # by drafter

_SHOWN_DEPTHS = 4
_COLUMNS = {
    "tokens_per_second": ("tokens/s", ".1f"),
    "speedup": ("vs none", ".2f"),
    "tokens_per_pass": ("tokens/pass", ".2f"),
    "prefill_tokens_per_second": ("prefill tokens/s", ".0f"),
    "host_share": ("outside graphs", ".1%"),
}


def figures(results: Mapping[str, Sequence[Result]]) -> Figures:
    rows = {name: _totals(runs) for name, runs in results.items()}
    for row in rows.values():
        row["speedup"] = _ratio(row["tokens_per_second"] or 0, rows[BASELINE]["tokens_per_second"] or 0)
    return rows


def groups(report: Mapping[str, Any]) -> list[tuple[str, Figures]]:
    return [*report["categories"].items(), ("overall", report["overall"])]


def print_tables(report: Mapping[str, Any]) -> None:
    indent = max(len(name) for name in ("category", *report["categories"])) + 2

    def line(category: str, drafter: str, cells: Iterable[str]) -> None:
        print(f"{category:<{indent}}{drafter:<10} {'  '.join(cells)}".rstrip())

    print(f"{report['model']} on the {report['accelerator'].upper()}")
    line("category", "drafter", (title for title, _ in _COLUMNS.values()))
    for category, rows in groups(report):
        for drafter, row in rows.items():
            line(category, drafter, (_cell(row[key], form, len(title)) for key, (title, form) in _COLUMNS.items()))

    print("\nAccepted drafts, of those verified")
    depths = range(1, _SHOWN_DEPTHS + 1)
    line("category", "drafter", [*(f"depth {depth}" for depth in depths), "by source"])
    for category, rows in groups(report):
        for drafter, row in rows.items():
            if drafter != BASELINE:
                shares = (_cell(row["acceptance_by_depth"].get(depth, {}).get("share"), ".0%", 7) for depth in depths)
                sources = (f"{name} {one['share']:.0%}" for name, one in row["acceptance_by_drafter"].items())
                line(category, drafter, [*shares, ", ".join(sources)])


def _totals(results: Sequence[Result]) -> dict[str, Any]:
    stats = [result.stats for result in results]
    tokens, seconds = sum(s.decode_tokens for s in stats), sum(s.decode_seconds for s in stats)
    prompt_tokens = sum(len(result.prompt_tokens) for result in results)
    return {
        "prompts": len(results),
        "tokens_per_second": _ratio(tokens, seconds),
        "tokens_per_pass": _ratio(tokens, sum(s.decode_passes for s in stats)),
        "prefill_tokens_per_second": _ratio(prompt_tokens, sum(s.prefill_seconds for s in stats)),
        "host_share": _ratio(seconds - sum(s.graph_seconds for s in stats), seconds),
        "acceptance_by_depth": _acceptance(s.acceptance_by_depth for s in stats),
        "acceptance_by_drafter": _acceptance(s.acceptance_by_drafter for s in stats),
    }


def _acceptance(tallies: Iterable[Mapping[Any, Acceptance]]) -> dict[Any, dict[str, float]]:
    sums: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for tally in tallies:
        for key, one in tally.items():
            sums[key].update(vars(one))
    return {key: {**one, "share": one["accepted"] / one["proposed"]} for key, one in sorted(sums.items())}


def _ratio(amount: float, per: float) -> float | None:
    """A quotient. None where nothing was measured, as when every answer ends at its first token."""
    return amount / per if per else None


def _cell(value: float | None, form: str, size: int) -> str:
    return ("-" if value is None else format(value, form)).rjust(size)
