"""Draws the report of `bench`."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from litert_executor.cli.bench_figures import groups
from litert_executor.errors import Error
from litert_executor.store import storage

_FORMATS = (".png", ".svg", ".pdf")


def check_can_plot(path: Path) -> None:
    """Refuses a plot that could not be written, before any measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise Error(f"--plot takes its format from the file's name. End {path} in one of {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib. Install litert-executor with its [plot] extra.")
    storage.check_writable(path)


def plot(report: Mapping[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # categories are users' text
        figure = Figure(figsize=(max(9, 1.3 * min(len(report["categories"]), 40)), 9), layout="constrained")
        speed, passes, depths = figure.subplots(3)
        _bars(speed, report, "tokens_per_second", "tokens per second")
        _bars(passes, report, "tokens_per_pass", "tokens per pass")
        for index, row in enumerate(report["overall"].values()):
            accepted = row["acceptance_by_depth"]
            depths.plot(list(accepted), [100 * one["share"] for one in accepted.values()], "o-", color=f"C{index}")
        depths.set(xlabel="depth", ylabel="% of verified drafts accepted", ylim=(0, 105))
        depths.locator_params("x", integer=True)
        speed.set_title(f"{report['model']} on the {report['accelerator'].upper()}")
        figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=len(report["overall"]))
        with storage.explaining_failure(path), storage.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())


def _bars(axes: Any, report: Mapping[str, Any], key: str, label: str) -> None:
    names, rows = zip(*groups(report), strict=True)
    drafters, places = list(report["overall"]), np.arange(len(names))
    size = 0.8 / len(drafters)
    for index, drafter in enumerate(drafters):
        heights = [row[drafter][key] or 0 for row in rows]
        axes.bar(places + (index + 0.5) * size - 0.4, heights, size, label=drafter, color=f"C{index}")
    axes.set_xticks(places, names)
    axes.set_ylabel(label)
