exports_files(["pyproject.toml"])

py_binary(
    name = "litert-executor",
    srcs = ["//bazel:main.py"],
    main = "//bazel:main.py",
    visibility = ["//visibility:public"],
    deps = [
        "//converters",
        "//litert_executor",
    ],
)
