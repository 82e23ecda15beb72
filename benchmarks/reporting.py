"""What the benchmarks share: Markdown rows, and a reading of memory."""

from pathlib import Path


def print_row(*cells: str, heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |")
    if heading:
        print("|---" * len(cells) + "|")


def resident_megabytes(kind: str = "VmRSS") -> float:
    """ "RssAnon" leaves out mapped files, such as the embeddings, whose pages come in as their tokens do."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) * 1024 / 1e6
