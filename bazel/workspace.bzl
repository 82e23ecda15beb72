"""What a WORKSPACE file needs to use litert-executor. docs/bazel.md describes it."""

_TOOLCHAIN = """\
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = {path}, python_version = "PY3", stub_shebang = "#!" + {path})

py_runtime_pair(name = "pair", py3_runtime = ":runtime")

toolchain(name = "toolchain", toolchain = ":pair", toolchain_type = "@bazel_tools//tools/python:toolchain_type")
"""

def _python_impl(ctx):
    python = ctx.attr.interpreter or ctx.which("python3") or "python3"

    # A virtual environment's interpreter is a link that must not be followed, so it is asked for its own path.
    found = ctx.execute([python, "-c", "import sys, ai_edge_litert, litert_lm_builder; print(sys.executable)"])
    if found.return_code:
        fail("%s lacks the packages of litert-executor. Put the bin folder of an environment " % python +
             "that has them first on the PATH.\n" + found.stderr)
    ctx.file("BUILD", _TOOLCHAIN.format(path = repr(found.stdout.strip())))

python_repository = repository_rule(_python_impl, attrs = {"interpreter": attr.string()}, environ = ["PATH"], local = True)

def litert_executor_python(interpreter = ""):
    """Makes the Python toolchain of an interpreter that has our dependencies: by default, python3 on the PATH."""
    python_repository(name = "litert_executor_python", interpreter = interpreter)
    native.register_toolchains("@litert_executor_python//:toolchain")

def _stand_in_impl(ctx):
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)
        ctx.file("".join(path.rpartition("/")[:2]) + "BUILD")

_stand_in = repository_rule(_stand_in_impl, attrs = {"files": attr.string_dict()})

def _native(*rules):
    return "".join(["def %s(**attributes):\n    native.%s(**attributes)\n" % (rule, rule) for rule in rules])

def offline_stand_ins():
    """Replaces the repositories that Bazel 7 would download for any build. Leave it out if you use the real ones."""
    _stand_in(name = "rules_cc", files = {"cc/defs.bzl": _native("cc_library", "cc_binary", "cc_toolchain", "cc_toolchain_suite")})
    _stand_in(name = "rules_python", files = {"python/defs.bzl": _native("py_library", "py_binary", "py_test")})
    _stand_in(name = "bazel_skylib", files = {"bzl_library.bzl": "def bzl_library(**attributes):\n    pass\n"})
