"""Aliases of `litert_executor.drafters`, for programs that import the drafters from here.

The library never imports this package, so an app may have a module of the same name.
"""

import importlib
import pkgutil
import sys

from litert_executor import drafters, errors

_MODULES = {"errors": errors} | {
    module.name: importlib.import_module(f"{drafters.__name__}.{module.name}")
    for module in pkgutil.iter_modules(drafters.__path__)
}
globals().update(_MODULES)
sys.modules.update({f"{__name__}.{name}": module for name, module in _MODULES.items()})
