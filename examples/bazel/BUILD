load("@litert_executor//bazel:defs.bzl", "litert_lm_bundle", "litert_lm_regression_test")

# A tiny random checkpoint stands in for yours, which would be `glob(["my_model/*"])`.
py_binary(
    name = "make_checkpoint",
    srcs = ["make_checkpoint.py"],
)

genrule(
    name = "checkpoint",
    outs = [
        "tiny/config.json",
        "tiny/model.safetensors",
        "tiny/tokenizer.json",
        "tiny/tokenizer_config.json",
    ],
    cmd = "$(location :make_checkpoint) $(RULEDIR)/tiny",
    tools = [":make_checkpoint"],
)

litert_lm_bundle(
    name = "float",
    checkpoint = [":checkpoint"],
    context = 128,
    quantize = "none",
)

litert_lm_bundle(
    name = "npu",
    checkpoint = [":checkpoint"],
    context = 128,
    prefill_lengths = [16],
    quantize = "a16w8",
    soc = "intel-cpu",
)

# Fails if the quantized model, through the compiler and the dispatch library, strays from the float one.
litert_lm_regression_test(
    name = "npu_test",
    accelerator = "npu",
    bundle = ":npu",
    reference = ":float",
)

# The same through Qualcomm's compiler and emulator. It takes longer, so it runs only when it is named.
litert_lm_bundle(
    name = "sm8650",
    checkpoint = [":checkpoint"],
    context = 64,
    prefill_lengths = [16],
    quantize = "a16w8",
    soc = "SM8650",
    tags = ["manual"],
    widths = [8],
)

litert_lm_regression_test(
    name = "emulator_test",
    accelerator = "npu-emulator",
    bundle = ":sm8650",
    reference = ":float",
    shard_count = 2,
    tags = ["manual"],
)
