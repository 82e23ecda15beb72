py_library(
    name = "drafters",
    srcs = glob(["**/*.py"]),
    data = glob(["heads/*.safetensors"]),
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = ["//litert_executor"],
)
