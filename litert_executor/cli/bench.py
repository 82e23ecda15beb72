"""Measure a model's speed with each drafter."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from drafters.errors import Error
from litert_executor import checks
from litert_executor.cli import flags
from litert_executor.cli.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts
from litert_executor.decoding.options import DRAFTERS, GenerateOptions
from litert_executor.decoding.results import Result
from litert_executor.model import Model

_BASELINE = "none"
_COLUMNS = {
    "tokens_per_second": ("tokens/s", ".1f"),
    "speedup": ("vs none", ".2f"),
    "tokens_per_pass": ("tokens/pass", ".2f"),
    "prefill_tokens_per_second": ("prefill tokens/s", ".0f"),
    "host_share": ("outside graphs", ".1%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--prompts", metavar="FILE", help="JSON lines, each with a prompt (default: a built-in set)")
    parser.add_argument("--limit", type=int, metavar="N", help="run only the first N prompts of each category")
    parser.add_argument("--drafter", dest="only", metavar="NAME", help="compare only this drafter with none")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    flags.add_options(parser, GenerateOptions, leave_out={"drafter"})


def run(arguments: argparse.Namespace) -> None:
    options = flags.given_options(arguments, GenerateOptions)
    drafters = dict.fromkeys([_BASELINE, *(DRAFTERS if arguments.only is None else [arguments.only])])
    calls = {name: options | {"drafter": name} for name in drafters}
    if len(calls) > 1:  # the baseline is plain decoding, so a width is for the drafters
        calls[_BASELINE]["width"] = 1
    for call in (options, *calls.values()):
        GenerateOptions.of(call)
    prompts = read_prompts(str(BUILT_IN) if arguments.prompts is None else arguments.prompts)
    if arguments.limit is not None:
        prompts = first_of_each(prompts, checks.whole_number("--limit", arguments.limit, 1))

    with flags.load_model(arguments) as model:
        if arguments.only is None and not model.executor.has_drafter:
            del calls["mtp"]
        results = _measure(model, prompts, calls)
        report: dict[str, Any] = {"model": arguments.model, "accelerator": model.executor.accelerator}
    categories = dict.fromkeys(prompt.category for prompt in prompts)
    report["overall"] = _figures(results, range(len(prompts)))
    report["categories"] = {
        name: _figures(results, [index for index, prompt in enumerate(prompts) if prompt.category == name])
        for name in categories
    }
    if arguments.json:
        flags.print_json(report)
    else:
        _print(report)


def _measure(model: Model, prompts: Sequence[BenchPrompt], calls: dict[str, dict[str, Any]]) -> dict[str, list[Result]]:
    """The drafters take turns on each prompt, so that a busy moment on the machine hits them alike."""
    from tqdm import tqdm  # not needed by the other commands

    for call in calls.values():
        model.stream([0], **call)
    for prompt in prompts:  # a stream checks its input and runs nothing, so a bad prompt costs no measuring
        for call in calls.values():
            try:
                model.stream(prompt.text, **call)
            except Error as error:
                raise Error(f"The prompt on line {prompt.line} cannot be run. {error}") from None
    for call in calls.values():  # a signature's first run is slow
        model.generate(prompts[0].text, **call | {"max_tokens": 16})

    results: dict[str, list[Result]] = {name: [] for name in calls}
    for prompt in tqdm(prompts, desc="Measuring", unit="prompt", leave=False):
        for name, call in calls.items():
            model.executor.truncate(0)
            results[name].append(model.generate(prompt.text, **call))
    return results


def _figures(results: dict[str, list[Result]], indices: Iterable[int]) -> dict[str, dict[str, float | None]]:
    chosen = list(indices)
    figures = {name: _totals([runs[index] for index in chosen]) for name, runs in results.items()}
    for row in figures.values():
        row["speedup"] = _ratio(row["tokens_per_second"] or 0, figures[_BASELINE]["tokens_per_second"] or 0)
    return figures


def _totals(results: Sequence[Result]) -> dict[str, float | None]:
    stats = [result.stats for result in results]
    tokens, seconds = sum(s.decode_tokens for s in stats), sum(s.decode_seconds for s in stats)
    prompt_tokens = sum(len(result.prompt_tokens) for result in results)
    return {
        "prompts": len(results),
        "tokens_per_second": _ratio(tokens, seconds),
        "tokens_per_pass": _ratio(tokens, sum(s.decode_passes for s in stats)),
        "prefill_tokens_per_second": _ratio(prompt_tokens, sum(s.prefill_seconds for s in stats)),
        "host_share": _ratio(seconds - sum(s.graph_seconds for s in stats), seconds),
    }


def _ratio(amount: float, per: float) -> float | None:
    """None where nothing was measured, as when every answer ends at its first token."""
    return amount / per if per else None


def _print(report: dict[str, Any]) -> None:
    groups = [*report["categories"].items(), ("overall", report["overall"])]
    indent = max(len(name) for name in ("category", *report["categories"])) + 2
    print(f"{report['model']} on the {report['accelerator'].upper()}")
    print(f"{'category':<{indent}}{'drafter':<9}" + "  ".join(title for title, _ in _COLUMNS.values()))
    for category, figures in groups:
        for drafter, row in figures.items():
            cells = (
                ("-" if row[key] is None else format(row[key], form)).rjust(len(title))
                for key, (title, form) in _COLUMNS.items()
            )
            print(f"{category:<{indent}}{drafter:<9}" + "  ".join(cells))
