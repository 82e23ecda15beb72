"""What the benchmarks share: one rendering of a prompt, a reading of memory, and Markdown rows."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import litert_executor as lx
from litert_executor.text.chat_template import ChatTemplate


def rendered(text: str, bundle: lx.Bundle) -> str:
    manifest = bundle.manifest()
    if manifest.chat_template is None:
        return text
    return ChatTemplate(manifest.chat_template, manifest.special_tokens).render([{"role": "user", "content": text}])


def check_same_prompt(runs: Iterable[Mapping[str, float]]) -> None:
    if len(counts := {run["prompt_tokens"] for run in runs}) > 1:
        sys.exit(f"The engines saw prompts of different lengths, {counts}, so the comparison would be unfair.")


def print_row(*cells: str, heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |")
    if heading:
        print("|---" * len(cells) + "|")


def resident_megabytes(kind: str = "VmRSS") -> float:
    """ "RssAnon" leaves out mapped files, such as the embeddings, whose pages come in as their tokens do."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) * 1024 / 1e6
