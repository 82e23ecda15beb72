"""Aliases of `litert_executor.drafters`, for programs that import the drafters from here.

The library never imports this package, so an app may have a module of the same name.
"""
