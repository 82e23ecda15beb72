py_library(
    name = "litert_executor",
    srcs = glob(["**/*.py"]),
    data = glob(
        ["**"],
        exclude = [
            "BUILD",
            "**/*.py",
            "**/__pycache__/**",
            "backends/cpu/*.dll",
            "backends/cpu/*.so",
            "backends/cpu/csrc/**",
        ],
    ) + [":backends/cpu/_kernels.abi3.so"],
    imports = [".."],
    visibility = ["//visibility:public"],
)

filegroup(
    name = "kernel_sources",
    srcs = glob([
        "backends/cpu/csrc/**/*.c",
        "backends/cpu/csrc/**/*.h",
    ]),
    visibility = ["//tests:__pkg__"],
)

cc_binary(
    name = "backends/cpu/_kernels.abi3.so",
    srcs = [":kernel_sources"],
    copts = [
        "-std=c11",
        "-O3",
        "-ffp-contract=off",
        "-fvisibility=hidden",
        "-falign-functions=64",
        "-falign-loops=64",
    ],
    includes = ["backends/cpu/csrc"],
    linkopts = ["-pthread"],
    linkshared = True,
)
