"""Runs LiteRT-LM's exporter: `python -m benchmarks.litert_lm_export MODEL FOLDER OPTIONS_JSON`."""

import json
import sys
from unittest import mock


def main(model: str, folder: str, options: str) -> None:
    # In litert-torch 0.10 this image model imports tensorflow, which the package does not declare.
    sys.modules["litert_torch.generative.export_hf.model_ext.bonsai_flux2"] = mock.MagicMock()
    from litert_torch.generative.export_hf import export

    export.export(model, folder, **json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
