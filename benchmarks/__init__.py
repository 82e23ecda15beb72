"""The benchmarks. `python -m benchmarks --help` lists them, and docs/performance.md shows their results."""
