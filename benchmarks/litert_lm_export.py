"""Runs LiteRT-LM's exporter: `python litert_lm_export.py MODEL FOLDER OPTIONS_JSON`, in its own environment."""

import json
import sys
from pathlib import Path
from unittest import mock

_ENVIRONMENT = Path(".venv", "exporter")


def exporter_python() -> Path:
    """The Python of the exporter's environment, which has the older transformers that it needs."""
    python = Path(__file__).parent.parent / _ENVIRONMENT / "bin" / "python"
    if not python.exists():
        raise FileNotFoundError(f"LiteRT-LM's exporter has no environment. Run `make {_ENVIRONMENT}/.installed`.")
    return python


def main(model: str, folder: str, options: str) -> None:
    # In litert-torch 0.10 this image model imports tensorflow, which the package does not declare.
    sys.modules["litert_torch.generative.export_hf.model_ext.bonsai_flux2"] = mock.MagicMock()
    from litert_torch.generative.export_hf import export

    export.export(model, folder, **json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
