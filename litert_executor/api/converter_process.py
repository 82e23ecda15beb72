"""Its contents are now in `api.conversion`."""

from litert_executor.api.conversion import (
    ADAPTER_CONFIG,
    CHECKPOINT_FILES,
    CONFIGS,
    NAMED_TEMPLATES,
    compile_bundle,
    run_job,
)

__all__ = ["ADAPTER_CONFIG", "CHECKPOINT_FILES", "CONFIGS", "NAMED_TEMPLATES", "compile_bundle", "run_job"]
