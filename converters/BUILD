py_library(
    name = "converters",
    srcs = glob(["**/*.py"]),
    data = glob([
        "**/*.jsonl",
        "**/*.safetensors",
    ]),
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = ["//litert_executor"],
)
