py_library(
    name = "drafters",
    srcs = glob(["**/*.py"]),
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = ["//litert_executor"],
)
