"""Makes the tables of the README and of the manual from the records in benchmarks/results/."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Benchmark, Record, Row
from benchmarks.worker import PEERS, ROOT

RESULTS = ROOT / "benchmarks" / "results"
PAGES = (
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("performance", "processors", "quantized-sources")),
)

_HEADLINES = "headlines"  # the README's table. Every other marker names a benchmark.
_BLOCK = re.compile(r"(?P<opening><!-- table: (?P<name>[\w-]+) -->\n).*?(?P<closing><!-- end -->)", re.DOTALL)
_SIMULATOR = "llvm-mca"
_SIZE = re.compile(r"([\d.]+)([mb])\b", re.IGNORECASE)  # in a model's name


def read_records(folder: Path) -> list[Record]:
    """The smallest model comes first."""
    records = [Record(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]
    return sorted(records, key=_millions_of_weights)


def filled(page: str, benchmarks: Mapping[str, Benchmark], records: Sequence[Record]) -> str:
    """The page with a new table between each pair of markers."""

    def block(match: re.Match[str]) -> str:
        if match["name"] == _HEADLINES:
            text = _headlines(benchmarks, records)
        else:
            text = captioned_table(benchmarks, [record for record in records if record.benchmark == match["name"]])
        return f"{match['opening']}{text}\n{match['closing']}"

    return _BLOCK.sub(block, page)


def captioned_table(benchmarks: Mapping[str, Benchmark], records: Sequence[Record]) -> str:
    """The records of one benchmark, and where they were measured."""
    if not records:
        return "No run of this benchmark is recorded."
    rows = []
    for record in records:
        own_rows = record.rows or benchmarks[record.benchmark].rows(record)
        rows += [{"Model": record.model} | row for row in own_rows]

    if len(records) == 1:  # the caption names it
        rows = [{heading: cell for heading, cell in row.items() if heading != "Model"} for row in rows]
    return f"{_table(rows)}\n\n{_caption(records)}"


def _caption(records: Sequence[Record]) -> str:
    models: dict[str, list[str]] = {}  # by where their figures come from
    for record in records:
        models.setdefault(_provenance(record), []).append(record.model)
    lines = [f"{', '.join(names)}: {provenance}." for provenance, names in models.items()]
    lines += [f"`{record.command}`" for record in records if record.command]
    return "<br>\n".join(lines)


def _headlines(benchmarks: Mapping[str, Benchmark], records: Sequence[Record]) -> str:
    order = list(benchmarks)
    measured = sorted((one for one in records if one.samples), key=lambda one: order.index(one.benchmark))
    rows = []
    sources = []
    for record in [*measured, *(one for one in records if not one.samples)]:
        figures = benchmarks[record.benchmark].headlines(record) if record.samples else record.headlines
        for title, figure in figures.items():
            release = record.release.split()[0]
            rows.append({"Task": title, "Speed": figure, "Release": release})
            sources.append(f"Release {release} ran on {record.hardware}.")
    return f"{_table(rows)}\n\n{' '.join(dict.fromkeys(sources))}"


def _provenance(record: Record) -> str:
    if _SIMULATOR in record.versions:  # the machine on which it ran makes no difference
        tools = ", ".join(f"{name} {version}" for name, version in record.versions.items())
        return f"estimated, not measured, by release {record.release} with {tools}"
    parts = [f"measured by release {record.release} on {record.hardware}"]
    peers = [f"{name} {version}" for name, version in record.versions.items() if name in PEERS]
    if peers:
        parts.append(f"beside {' and '.join(peers)}")
    if record.transcribed_from:
        parts.append(f"and transcribed from {record.transcribed_from}")
    elif "rounds" in record.settings:
        parts.append("in 1 round" if record.settings["rounds"] == 1 else f"in {record.settings['rounds']} rounds")
    return ", ".join(parts)


def _table(rows: Sequence[Row]) -> str:
    headings = _headings(rows)
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    above: Row = {}
    for row in rows:
        cells = [row.get(heading, "") for heading in headings]
        for index, heading in enumerate(headings[:-1]):  # what a row's start repeats of the row above is left blank
            if row.get(heading) != above.get(heading):
                break
            cells[index] = ""
        lines.append(f"| {' | '.join(cells)} |")
        above = row
    return "\n".join(lines)


def _headings(rows: Sequence[Row]) -> list[str]:
    """Every row's headings. One that the earlier rows lack goes after its left neighbour."""
    headings: list[str] = []
    for row in rows:
        place = 0
        for heading in row:
            if heading not in headings:
                headings.insert(place, heading)
            place = headings.index(heading) + 1
    return headings


def _millions_of_weights(record: Record) -> float:
    size = _SIZE.search(record.model)
    if not size:
        return 0
    return float(size[1]) * (1000 if size[2].lower() == "b" else 1)
