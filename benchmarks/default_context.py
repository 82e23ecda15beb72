"""What the default context costs: start-up, memory and decoding beside a baseline, as a Markdown table.

The baseline is this code at a context of 2,048 or, with --baseline, another checkout with its own default. The two take
turns on one bundle, each in a new process. Each ratio is the median of the rounds' ratios.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

from benchmarks.reporting import print_row
from litert_executor.backends.litert.device import usable_cores

Figures = dict[str, float]
_ROOT = Path(__file__).parent.parent
# It uses only the public API, so that it runs in any release.
_MEASURE = """
import json, sys, time
import litert_executor as lx

start = time.perf_counter()
llm = lx.load(sys.argv[1], **json.loads(sys.argv[2]))
figures = {"Context": llm.context, "Warm load, ms": 1e3 * (time.perf_counter() - start)}

def tokens_per_second(drafter):
    prompt = "Explain to a child how a river finds its way to the sea."
    stats = llm.generate(prompt, max_tokens=96, drafter=drafter, ignore_eos=True).stats
    return stats.decode_tokens / stats.decode_seconds

figures["Plain decoding, tokens/s"] = tokens_per_second("none")
figures["Default decoding, tokens/s"] = tokens_per_second("auto")
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
for title, field in (("Peak memory, MB", "VmHWM"), ("Address space, MB", "VmSize")):
    figures[title] = int(status[field].split()[0]) * 1024 / 1e6
print(json.dumps(figures))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="converted without --context")
    parser.add_argument("--baseline", type=Path, help="a checkout of another release, with its kernel built")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    options = {"threads": arguments.threads}
    contestants = {
        "Baseline": (arguments.baseline, options) if arguments.baseline else (_ROOT, options | {"context": 2048}),
        "Default": (_ROOT, options),
    }

    runs: dict[str, list[Figures]] = {name: [] for name in contestants}
    for index in tqdm(range(arguments.rounds + 1), "Taking turns"):
        for name in sorted(contestants, reverse=bool(index % 2)):
            runs[name].append(_measure(arguments.bundle, *contestants[name]))
    baseline, default = (runs[name][1:] for name in contestants)  # the first round fills the weight cache

    print(f"{arguments.bundle.name}, {arguments.threads} threads\n")
    print_row(f"Medians of {arguments.rounds} processes", *contestants, "Ratio", heading=True)
    for title in baseline[0]:
        medians = [statistics.median(run[title] for run in side) for side in (baseline, default)]
        ratio = statistics.median(ours[title] / theirs[title] for theirs, ours in zip(baseline, default, strict=True))
        print_row(title, *(f"{median:,.0f}" for median in medians), f"{ratio:.2f}×")


def _measure(bundle: Path, checkout: Path, options: dict[str, int]) -> Figures:
    command = [sys.executable, "-P", "-c", _MEASURE, str(bundle), json.dumps(options)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    main()
