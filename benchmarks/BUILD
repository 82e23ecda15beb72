py_library(
    name = "benchmarks",
    srcs = glob(["**/*.py"]),
    data = ["prompts.jsonl"] + glob([
        "*.c",
        "results/*.json",
    ]),
    imports = [".."],
    visibility = ["//tests:__pkg__"],
    deps = ["//converters"],
)
