"""A drop-in for `litert_lm`: `from litert_executor import plugin as litert_lm`.

`Engine`, and the sessions and conversations that it makes, are ours. Every other name is `litert_lm`'s own.
"""

from typing import Any

try:
    import litert_lm
except ImportError as error:
    raise ImportError(f"The plugin needs litert_lm ({error}). Install litert-executor's [plugin] extra.") from None

from litert_executor.plugin.conversation import Conversation
from litert_executor.plugin.engine import Engine
from litert_executor.plugin.session import Session

__all__ = ["Conversation", "Engine", "Session"]
__all__ += [name for name in litert_lm.__all__ if name not in __all__]


def __getattr__(name: str) -> Any:
    if name in __all__ or name == "interfaces":
        return getattr(litert_lm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
