load("//bazel:defs.bzl", "litert_lm_regression_test")

py_library(
    name = "sources",
    testonly = True,
    srcs = glob(["**/*.py"]),
    data = glob(
        ["**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ) + [
        "//:project_files",
        "//bazel:regression_test",
        "//litert_executor:kernel_sources",
    ],
    deps = ["//benchmarks"],
)

# Only the files that make the tiny models, so that a change to a test does not convert them again.
py_binary(
    name = "catalogue",
    testonly = True,
    srcs = [name + ".py" for name in [
        "__init__",
        "catalogue",
        "chatty",
        "command",
        "families",
        "heads",
        "tiny",
    ]],
    deps = ["//converters"],
)

genrule(
    name = "tiny_models",
    testonly = True,
    outs = ["tiny_models.tar"],
    # Tiny models gain nothing from torch's threads, which spin while other jobs want the cores.
    cmd = "OMP_NUM_THREADS=1 $(location :catalogue) $@ > $@.log 2>&1 || (tail -n 40 $@.log; exit 1)",
    tools = [":catalogue"],
)

TEST_FILES = glob(
    ["**/test_*.py"],
    exclude = [
        "arm/*",  # `make test-arm` runs it
        "cpu_layout/*",  # all of its tests are slow
    ],
)

# The folder of each, where "top" stands for this one.
FOLDERS = {file: file.partition("/")[0] if "/" in file else "top" for file in TEST_FILES}

# `//...` runs all_test. A target for each folder would have its workers import torch, convert what the archive lacks,
# and wait for the folder's longest file, so those targets run only when they are named.
# Slow tests need the network or a git checkout.
[py_test(
    name = folder + "_test",
    timeout = "eternal",
    srcs = ["main.py"],
    args = ["tests/" + file for file in TEST_FILES if folder in ("all", FOLDERS[file])] + [
        "-m 'not slow and not chips and not extended'",
        "--numprocesses=auto",
        "--maxprocesses=4",
        "--dist=loadfile",
        "--no-loadscope-reorder",
        "--durations=40",
    ],
    data = [":tiny_models"],
    env = {"TINY_MODELS": "$(rootpath :tiny_models)"},
    main = "main.py",
    tags = ["exclusive"] + ([] if folder == "all" else ["manual"]),  # its workers take every core
    deps = [":sources"],
) for folder in ["all"] + depset(FOLDERS.values()).to_list()]

# Some of those again, which need no conversion.
py_test(
    name = "quick_test",
    srcs = ["main.py"],
    args = [
        "tests/speculation/test_tree.py",
        "tests/executor/test_masks_and_chunks.py",
        "tests/npu",
        "--bundle=tests/data/format_2.litertlm",
        "--golden=tests/data/golden_format_1.safetensors",
        "--accelerator=cpu",
    ],
    main = "main.py",
    tags = ["quick"],
    deps = [":sources"],
)

litert_lm_regression_test(
    name = "stored_bundle_test",
    bundle = "data/format_2.litertlm",
    golden = "data/golden_format_1.safetensors",
    tags = ["quick"],
)

test_suite(
    name = "quick",
    tags = ["quick"],
)
