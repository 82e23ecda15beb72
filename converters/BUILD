py_library(
    name = "converters",
    srcs = glob(["**/*.py"]),
    data = glob([
        "**/*.jsonl",
    ]),
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = [
        "//drafters",
        "//litert_executor",
    ],
)
