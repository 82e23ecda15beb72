"""Measure a model's speed with each drafter."""

import argparse
import collections
import importlib.util
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from litert_executor import checks
from litert_executor.api.model import Model
from litert_executor.backends.litert import dispatch
from litert_executor.bundle import contract
from litert_executor.cli import flags
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Acceptance, Result
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.speculation import registry
from litert_executor.speculation.options import LOOKAHEAD_OPTIONS
from litert_executor.store import storage
from litert_executor.store.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts

_BASELINE = "none"
_SHOWN_DEPTHS = range(1, 5)
_COLUMNS = {  # each figure's title and format
    "tokens_per_second": ("tokens/s", ".1f"),
    "speedup": ("vs none", ".2f"),
    "tokens_per_pass": ("tokens/pass", ".2f"),
    "prefill_tokens_per_second": ("prefill tokens/s", ".0f"),
    "host_share": ("outside graphs", ".1%"),
}
_PLOT_FORMATS = (".png", ".svg", ".pdf")

_ByDrafter = dict[str, dict[str, Any]]  # options, or figures
_Run = dict[str, Result]  # one prompt's results, by drafter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--prompts", metavar="FILE", help="JSON lines, each with a prompt (default: a built-in set)")
    parser.add_argument("--limit", type=int, metavar="N", help="run only the first N prompts of each category")
    parser.add_argument("--drafter", dest="only", metavar="NAME", help="compare only this drafter with none")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument("--plot", metavar="FILE", help="also draw them, as .png, .svg or .pdf")
    parser.add_argument(
        "--max-tokens", type=int, default=128, metavar="N", help="the most tokens in an answer (default: %(default)s)"
    )
    flags.add_options(parser, GenerateOptions, leave_out={"drafter", "logprobs", "max_tokens"})


def run(arguments: argparse.Namespace) -> None:
    options = _options_by_drafter(flags.given_options(arguments, GenerateOptions), arguments.only)
    plot_path = None if arguments.plot is None else _checked_plot_path(arguments.plot)
    prompts = read_prompts(str(BUILT_IN) if arguments.prompts is None else arguments.prompts)
    if arguments.limit is not None:
        prompts = first_of_each(prompts, checks.whole_number("--limit", arguments.limit, 1))

    with flags.load_model(arguments, shows_prefill=False) as model:
        if arguments.only is None:
            options = {drafter: one for drafter, one in options.items() if _can_draft(model.executor, drafter)}
        _check_prompts(model, prompts, options)
        runs = _measure(model, prompts, options)
        accelerator = model.executor.accelerator
        head = _head_of(model)
        library = dispatch.loaded_library() if arguments.accelerator == "npu" else None

    by_category = collections.defaultdict(list)
    for prompt, one in zip(prompts, runs, strict=True):
        by_category[prompt.category].append(one)
    report = {
        "model": arguments.model,
        "accelerator": accelerator,
        "dispatch_library": library._asdict() if library else None,
        "head": head,
        "overall": _figures(runs),
        "categories": {category: _figures(some) for category, some in by_category.items()},
    }
    if arguments.json:
        flags.print_json(report)
    else:
        _print_tables(report)
    if plot_path:
        _plot(report, plot_path)
        print(f"Wrote {plot_path}.", file=sys.stderr)


# Measuring


def _options_by_drafter(given: dict[str, Any], only: str | None) -> _ByDrafter:
    GenerateOptions.of(given | {"drafter": "lookahead" if only is None else only})
    drafters = [_BASELINE, *registry.BUILT_IN] if only is None else [_BASELINE, only]
    shared = {name: value for name, value in given.items() if name not in LOOKAHEAD_OPTIONS}
    options = {drafter: (given if drafter == "lookahead" else shared) | {"drafter": drafter} for drafter in drafters}
    if len(options) > 1:  # the baseline is plain decoding, so --width is for the others
        options[_BASELINE]["width"] = 1
    return options


def _can_draft(executor: Executor, drafter: str) -> bool:
    has_what_it_needs = {"mtp": executor.has_drafter, "lookahead": executor.takes_trees}.get(drafter, True)
    return drafter in (_BASELINE, "auto") or (len(executor.widths) > 1 and has_what_it_needs)


def _head_of(model: Model) -> dict[str, Any] | None:
    """The kind and the size of the bundle's MTP drafter, if it has one."""
    executor = model.executor
    if not (executor.has_drafter and isinstance(executor, NpuExecutor)):
        return None
    imported = executor.bundle.manifest().imported_drafter
    sections = [section for name, section in executor.bundle.sections.items() if name in contract.MTP_GRAPHS]
    return {"kind": imported["kind"] if imported else "MTP", "bytes": sum(section.size for section in sections)}


def _check_prompts(model: Model, prompts: Sequence[BenchPrompt], options: _ByDrafter) -> None:
    """Refuses bad options and prompts before any measuring. A stream checks its input, and runs nothing until read."""
    for one in options.values():
        model.stream([0], **one)
    for prompt in prompts:
        try:
            for one in options.values():
                model.stream(prompt.text, **one)
        except Error as error:
            raise Error(f"The prompt on line {prompt.line} cannot be run. {error}") from None


def _measure(model: Model, prompts: Sequence[BenchPrompt], options: _ByDrafter) -> list[_Run]:
    """Runs the drafters in turn on each prompt, so that a busy moment on the machine slows them alike."""
    from tqdm import tqdm  # slow to import

    for one in options.values():  # a signature's first run is slow
        warm_up: dict[str, Any] = one | {"max_tokens": 16, "isolated": True}
        model.generate(prompts[0].text, **warm_up)

    runs: list[_Run] = []
    seen = set[str]()
    for prompt in tqdm(prompts, desc="Measuring", unit="prompt", leave=False):
        # "auto" would draft a repeated prompt's whole answer from its memory.
        isolation: dict[str, Any] = {"isolated": True} if prompt.text in seen else {}
        seen.add(prompt.text)
        runs.append({})
        for drafter, one in options.items():
            model.executor.truncate(0)
            runs[-1][drafter] = model.generate(prompt.text, **(one | isolation))
    return runs


# Figures


def _figures(runs: Sequence[_Run]) -> _ByDrafter:
    rows = {drafter: _totals([one[drafter] for one in runs]) for drafter in runs[0]}
    for row in rows.values():
        row["speedup"] = _ratio(row["tokens_per_second"] or 0, rows[_BASELINE]["tokens_per_second"] or 0)
    return rows


def _totals(results: Sequence[Result]) -> dict[str, Any]:
    stats = [result.stats for result in results]
    tokens = sum(one.decode_tokens for one in stats)
    seconds = sum(one.decode_seconds for one in stats)
    prompt_tokens = sum(len(result.prompt_tokens) for result in results)
    return {
        "prompts": len(results),
        "tokens_per_second": _ratio(tokens, seconds),
        "tokens_per_pass": _ratio(tokens, sum(one.decode_passes for one in stats)),
        "prefill_tokens_per_second": _ratio(prompt_tokens, sum(one.prefill_seconds for one in stats)),
        "host_share": _ratio(seconds - sum(one.graph_seconds for one in stats), seconds),
        "draft_share": _ratio(sum(one.seconds_by_stage.get("draft_graphs", 0.0) for one in stats), seconds),
        "acceptance_by_depth": _summed_acceptance(one.acceptance_by_depth for one in stats),
        "acceptance_by_drafter": _summed_acceptance(one.acceptance_by_drafter for one in stats),
    }


def _summed_acceptance(tallies: Iterable[Mapping[Any, Acceptance]]) -> dict[Any, dict[str, float]]:
    sums: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for tally in tallies:
        for key, acceptance in tally.items():
            sums[key].update(vars(acceptance))
    return {key: {**counts, "share": counts["accepted"] / counts["proposed"]} for key, counts in sorted(sums.items())}


def _ratio(numerator: float, denominator: float) -> float | None:
    """None where nothing was measured, as when every answer ends at its first token."""
    return numerator / denominator if denominator else None


# Tables and plots


def _title(report: Mapping[str, Any]) -> str:
    return f"{report['model']} on the {report['accelerator'].upper()}"


def _groups(report: Mapping[str, Any]) -> list[tuple[str, _ByDrafter]]:
    return [*report["categories"].items(), ("overall", report["overall"])]


def _print_tables(report: Mapping[str, Any]) -> None:
    indent = max(len(name) for name in ("category", *report["categories"])) + 2
    rows = [(category, *item) for category, figures in _groups(report) for item in figures.items()]

    def print_row(category: str, drafter: str, cells: Iterable[str]) -> None:
        print(f"{category:<{indent}}{drafter:<10} {'  '.join(cells)}".rstrip())

    print(_title(report))
    print_row("category", "drafter", (title for title, _ in _COLUMNS.values()))
    for category, drafter, row in rows:
        print_row(category, drafter, (_cell(row[key], spec, len(title)) for key, (title, spec) in _COLUMNS.items()))

    alone = report["overall"].get("mtp")
    if report["head"] and alone and alone["speedup"]:
        print(
            f"\nThe {report['head']['kind']} drafter, of {report['head']['bytes'] / 1e6:,.0f} MB, decodes alone at "
            f"{alone['speedup']:.2f} times the speed of none. Its graphs take {alone['draft_share']:.0%} of that time."
        )

    print("\nAccepted drafts, of those verified")
    print_row("category", "drafter", [*(f"depth {depth}" for depth in _SHOWN_DEPTHS), "by source"])
    for category, drafter, row in rows:
        if drafter != _BASELINE:
            shares = (row["acceptance_by_depth"].get(depth, {}).get("share") for depth in _SHOWN_DEPTHS)
            sources = ", ".join(f"{name} {one['share']:.0%}" for name, one in row["acceptance_by_drafter"].items())
            print_row(category, drafter, [*(_cell(share, ".0%", len("depth 1")) for share in shares), sources])


def _cell(value: float | None, spec: str, width: int) -> str:
    return ("-" if value is None else format(value, spec)).rjust(width)


def _checked_plot_path(name: str) -> Path:
    """Refuses a plot that could not be written, before any measuring."""
    path = checks.path("--plot", name)
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise Error(f"--plot takes its format from the file's name. End {path} in one of {', '.join(_PLOT_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib. Install litert-executor with its [plot] extra.")
    storage.check_writable(path)
    return path


def _plot(report: Mapping[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # categories are users' text
        inches = max(9, 1.3 * min(len(report["categories"]), 40))
        figure = Figure(figsize=(inches, 9), layout="constrained")
        speed, passes, depths = figure.subplots(3)
        _draw_bars(speed, report, "tokens_per_second")
        _draw_bars(passes, report, "tokens_per_pass")
        for index, row in enumerate(report["overall"].values()):
            by_depth = row["acceptance_by_depth"]
            depths.plot(list(by_depth), [100 * one["share"] for one in by_depth.values()], "o-", color=f"C{index}")
        depths.set(xlabel="depth", ylabel="% of verified drafts accepted", ylim=(0, 105))
        depths.locator_params("x", integer=True)
        speed.set_title(_title(report))
        figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=len(report["overall"]))
        with storage.explaining_failure(path), storage.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())


def _draw_bars(axes: Any, report: Mapping[str, Any], figure_name: str) -> None:
    """Draws a group of bars for each category, with one bar for each drafter."""
    categories, figures = zip(*_groups(report), strict=True)
    centres = np.arange(len(categories))
    bar_width = 0.8 / len(report["overall"])
    for index, drafter in enumerate(report["overall"]):
        heights = [one[drafter][figure_name] or 0 for one in figures]
        axes.bar(centres + (index + 0.5) * bar_width - 0.4, heights, bar_width, label=drafter, color=f"C{index}")
    axes.set_xticks(centres, categories)
    axes.set_ylabel(figure_name.replace("_", " "))
