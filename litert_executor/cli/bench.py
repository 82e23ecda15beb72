"""Measure a model's speed with each drafter."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from litert_executor import checks
from litert_executor.api.model import Model
from litert_executor.cli import bench_plot, flags
from litert_executor.cli.bench_figures import BASELINE, figures, print_tables
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Result
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.speculation.options import LOOKAHEAD_OPTIONS
from litert_executor.speculation.registry import BUILT_IN as DRAFTERS
from litert_executor.store.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts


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
    calls = _calls(flags.given_options(arguments, GenerateOptions), arguments.only)
    if picture := None if arguments.plot is None else checks.path("--plot", arguments.plot):
        bench_plot.check_can_plot(picture)
    prompts = read_prompts(str(BUILT_IN) if arguments.prompts is None else arguments.prompts)
    if arguments.limit is not None:
        prompts = first_of_each(prompts, checks.whole_number("--limit", arguments.limit, 1))

    with flags.load_model(arguments, shows_prefill=False) as model:
        if arguments.only is None:
            calls = {name: call for name, call in calls.items() if _can_draft(model.executor, name)}
        results = _measure(model, prompts, calls)
        report: dict[str, Any] = {"model": arguments.model, "accelerator": model.executor.accelerator}
    report["overall"], report["categories"] = figures(results), {}
    for category in dict.fromkeys(prompt.category for prompt in prompts):
        chosen = [index for index, prompt in enumerate(prompts) if prompt.category == category]
        report["categories"][category] = figures({name: [runs[i] for i in chosen] for name, runs in results.items()})
    (flags.print_json if arguments.json else print_tables)(report)
    if picture:
        bench_plot.plot(report, picture)
        print(f"Wrote {picture}.", file=sys.stderr)


def _calls(options: dict[str, Any], only: str | None) -> dict[str, dict[str, Any]]:
    """The options for each drafter."""
    drafters = dict.fromkeys([BASELINE, *(DRAFTERS if only is None else [only])])
    shared = {name: value for name, value in options.items() if name not in LOOKAHEAD_OPTIONS}
    GenerateOptions.of(options | {"drafter": "lookahead" if only is None else only})
    calls = {name: (options if name == "lookahead" else shared) | {"drafter": name} for name in drafters}
    if len(calls) > 1:  # the baseline is plain decoding, so a width is for the drafters
        calls[BASELINE]["width"] = 1
    return calls


def _can_draft(executor: Executor, drafter: str) -> bool:
    needs = {"mtp": executor.has_drafter, "lookahead": executor.takes_trees}
    return drafter in (BASELINE, "auto") or (len(executor.widths) > 1 and needs.get(drafter, True))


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
        short: dict[str, Any] = call | {"max_tokens": 16, "isolated": True}
        model.generate(prompts[0].text, **short)

    results: dict[str, list[Result]] = {name: [] for name in calls}
    seen = set[str]()  # "auto" would know a repeated prompt's answer by heart
    for prompt in tqdm(prompts, desc="Measuring", unit="prompt", leave=False):
        for name, call in calls.items():
            model.executor.truncate(0)
            fair: dict[str, Any] = call | {"isolated": True} if prompt.text in seen else call
            results[name].append(model.generate(prompt.text, **fair))
        seen.add(prompt.text)
    return results
