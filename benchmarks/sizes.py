"""How a conversion's time and memory grow with the model, beside LiteRT-LM's exporter, as a Markdown table."""

import argparse
from pathlib import Path

from benchmarks.exports import EVERY_LITERT_LM_RECIPE, LITERT_LM, OURS, OURS_INT4, export
from benchmarks.reporting import print_row

_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=_MODELS, help="checkpoints or hub names")
    ours = [OURS, OURS_INT4]
    parser.add_argument("--converters", nargs="+", choices=[*ours, *EVERY_LITERT_LM_RECIPE], default=[*ours, LITERT_LM])
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="where bundles are kept")
    arguments = parser.parse_args()
    print_row("Model", "Converter", "Seconds", "Peak memory, GB", "Bundle, MB", heading=True)
    for model in arguments.models:
        for name in arguments.converters:
            made = export(name, model, arguments.folder, again=True)
            figures = f"{made.seconds:.0f}", f"{made.peak_bytes / 1e9:.1f}", f"{made.bundle.stat().st_size / 1e6:,.0f}"
            print_row(Path(model).name, name, *figures)


if __name__ == "__main__":
    main()
