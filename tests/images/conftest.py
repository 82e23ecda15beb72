import os
from pathlib import Path

import filelock
import pytest

import litert_executor as lx


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    """Gives a family's tiny model in float. Each is converted once a run, or once in the folder TINY_VISION."""
    from tests.images.models import VisionModel, save_checkpoint

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = Path(os.environ.get("TINY_VISION") or shared / "vision")

    def converted(name):
        model = VisionModel(name, folder / name / "checkpoint", folder / name / "model.litertlm")
        with filelock.FileLock(f"{folder}-{name}.lock"):
            if not model.bundle.exists():
                save_checkpoint(model.checkpoint, name)
                shapes = {"context": 256, "widths": [4], "prefill_lengths": [16], "cache_sizes": [256]}
                lx.convert(model.checkpoint, model.bundle, quantize="none", **shapes)
        return model

    return converted


@pytest.fixture(scope="session")
def smolvlm(vision_models):
    return vision_models("smolvlm")
