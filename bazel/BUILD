# defs.bzl has the rules, and workspace.bzl what a WORKSPACE file calls.
exports_files(["main.py"])
