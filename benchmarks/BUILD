py_library(
    name = "benchmarks",
    srcs = glob(["**/*.py"]),
    imports = [".."],
    visibility = ["//tests:__pkg__"],
    deps = ["//converters"],
)
