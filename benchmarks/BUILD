py_library(
    name = "benchmarks",
    srcs = glob(["**/*.py"]),
    data = ["prompts.jsonl"] + glob(["results/*.json"]),
    imports = [".."],
    visibility = ["//tests:__pkg__"],
    deps = ["//converters"],
)
