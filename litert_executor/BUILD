py_library(
    name = "litert_executor",
    srcs = glob(["**/*.py"]),
    data = glob(["**/*.jsonl"]),
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = ["//drafters"],
)
