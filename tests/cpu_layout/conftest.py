import os
import subprocess
from pathlib import Path

import filelock
import pytest

from benchmarks.litert_lm_export import exporter_python
from tests.command import ROOT
from tests.tiny import Converted

USUAL = (
    "llama",
    "gemma4",
    "int8",
    "generative",
    "placeholder",
    "dynamic",
    "ring",
    "float16",
    "lfm2",
    "qwen3_5",
)  # the others are for `make test-extended`


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Gives a model of `exporting` by its name. Each is exported once a run, or once in the folder TINY_EXPORTS."""
    own = tmp_path_factory.getbasetemp()
    folder = Path(
        os.environ.get("TINY_EXPORTS") or (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "exports"
    )

    def exported(name):
        with filelock.FileLock(f"{folder}.lock"):
            missing = [
                one for one in (USUAL if name in USUAL else [name]) if not (folder / one / "model.litertlm").exists()
            ]
            if missing:
                command = [exporter_python(), "-m", "tests.cpu_layout.exporting", folder, *missing]
                done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
                assert not done.returncode, done.stderr[-3000:]
        return Converted(folder / name / "checkpoint", folder / name / "model.litertlm")

    return exported
