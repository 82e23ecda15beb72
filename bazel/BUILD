# defs.bzl has the rules, workspace.bzl what a WORKSPACE file calls, and extensions.bzl the same for a MODULE.bazel.
exports_files(["main.py"])

py_binary(
    name = "regression_test",
    srcs = ["regression_test.py"],
    visibility = ["//visibility:public"],
    deps = [
        "//converters",
        "//litert_executor",
    ],
)
