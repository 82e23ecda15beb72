filegroup(
    name = "project_files",
    srcs = ["pyproject.toml"] + glob([
        "*.md",
        "docs/**",
        "examples/*.py",
        "examples/android/*",
        "examples/lm_eval/*",
    ]),
    visibility = ["//tests:__pkg__"],
)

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
