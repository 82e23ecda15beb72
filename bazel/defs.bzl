"""Rules that convert a checkpoint and test the bundle. docs/bazel.md describes them."""

def _run(ctx, mnemonic, arguments, inputs, output, needs_network = False):
    ctx.actions.run(
        executable = ctx.executable._tool,
        arguments = arguments,
        inputs = inputs,
        outputs = [output],
        mnemonic = mnemonic,
        use_default_shell_env = True,
        execution_requirements = {"requires-network": "", "no-sandbox": ""} if needs_network else {},
    )

def _file_or_folder(files, attribute):
    """The path of one file or folder, or of the folder in which config.json lies."""
    if len(files) == 1 and files[0].basename != "config.json":
        return files[0].path
    folders = [file.dirname for file in files if file.basename == "config.json"]
    if len(folders) != 1:
        fail("%s must be one folder, or files among which is one config.json." % attribute)
    return folders[0]

def _bundle_impl(ctx):
    if bool(ctx.files.checkpoint) == bool(ctx.attr.hub_name):
        fail("Give either checkpoint or hub_name.")
    if ctx.files.mtp and ctx.attr.without_head:
        fail("Give mtp or without_head, not both.")
    bundle = ctx.actions.declare_file(ctx.label.name + ".litertlm")
    converted = ctx.actions.declare_file(ctx.label.name + ".uncompiled.litertlm") if ctx.attr.soc else bundle
    arguments = ["convert", ctx.attr.hub_name or _file_or_folder(ctx.files.checkpoint, "checkpoint"), "-o", converted.path]
    flags = {
        "--quantize": ctx.attr.quantize,
        "--context": str(ctx.attr.context or ""),
        "--widths": ",".join([str(size) for size in ctx.attr.widths]),
        "--prefill-lengths": ",".join([str(size) for size in ctx.attr.prefill_lengths]),
        "--cache-sizes": ",".join([str(size) for size in ctx.attr.cache_sizes]),
        "--mtp": "none" if ctx.attr.without_head else ctx.files.mtp and _file_or_folder(ctx.files.mtp, "mtp"),
        "--calibration": ctx.file.calibration and ctx.file.calibration.path,
    }
    arguments += ["%s=%s" % flag for flag in flags.items() if flag[1]]
    if ctx.attr.allow_inaccurate:
        arguments.append("--allow-inaccurate")
    inputs = ctx.files.checkpoint + ctx.files.mtp + ctx.files.calibration
    _run(ctx, "LiteRtConvert", arguments, inputs, converted, needs_network = bool(ctx.attr.hub_name))
    if ctx.attr.soc:
        _run(ctx, "LiteRtCompile", ["compile", converted.path, "--soc", ctx.attr.soc, "-o", bundle.path], [converted], bundle)
    return [
        DefaultInfo(files = depset([bundle]), runfiles = ctx.runfiles([bundle])),
        OutputGroupInfo(uncompiled = depset([converted])),
    ]

litert_lm_bundle = rule(
    _bundle_impl,
    doc = "Converts a checkpoint into NAME.litertlm and, given a `soc`, compiles it.",
    attrs = {
        "checkpoint": attr.label_list(allow_files = True, doc = "Its files, or its folder."),
        "hub_name": attr.string(doc = "In place of `checkpoint`. The action then uses the network."),
        "mtp": attr.label_list(allow_files = True, doc = "A head's file, or the files of an imported drafter."),
        "without_head": attr.bool(doc = "Leaves out the head that ships for the checkpoint."),
        "calibration": attr.label(allow_single_file = True),
        "quantize": attr.string(),
        "context": attr.int(),
        "widths": attr.int_list(),
        "prefill_lengths": attr.int_list(),
        "cache_sizes": attr.int_list(),
        "allow_inaccurate": attr.bool(),
        "soc": attr.string(),
        "_tool": attr.label(default = Label("//:litert-executor"), executable = True, cfg = "exec"),
    },
)

_SCRIPT = """\
#!/bin/sh
set -e
export LITERT_EXECUTOR_CACHE="$TEST_TMPDIR/cache"
exec {tool} {flags} "$@"
"""

def _quoted(text):
    return "'%s'" % text.replace("'", "'\\''")

def _regression_test_impl(ctx):
    if bool(ctx.file.golden) == bool(ctx.file.reference):
        fail("Give either golden or reference.")
    if ctx.file.reference and ctx.attr.latency and ctx.attr.accelerator not in ("", "cpu"):
        fail("A reference is timed on the CPU. For latency, give a golden from this accelerator.")
    files = {name: getattr(ctx.file, name) for name in ["bundle", "golden", "reference"]}
    values = {name: "./" + file.short_path for name, file in files.items() if file}
    values |= {name: getattr(ctx.attr, name) for name in ["accelerator", "dispatch_library", "tolerance", "latency"]}
    flags = " ".join([_quoted("--%s=%s" % flag) for flag in values.items() if flag[1]])
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    content = _SCRIPT.format(tool = _quoted("./" + ctx.executable._tool.short_path), flags = flags)
    ctx.actions.write(script, content, is_executable = True)

    # For the emulator, a bundle that shares its weights is built again from its source, which lies beside it.
    groups = ctx.attr.bundle[OutputGroupInfo] if OutputGroupInfo in ctx.attr.bundle else None
    runfiles = ctx.runfiles([file for file in files.values() if file], getattr(groups, "uncompiled", None))
    return [DefaultInfo(executable = script, runfiles = runfiles.merge(ctx.attr._tool[DefaultInfo].default_runfiles))]

litert_lm_regression_test = rule(
    _regression_test_impl,
    doc = "Runs the checks of `litert-executor check` on a bundle, as an absltest with one case for each.",
    test = True,
    attrs = {
        "bundle": attr.label(allow_single_file = True, mandatory = True),
        "golden": attr.label(allow_single_file = True, doc = "From `check --record`."),
        "reference": attr.label(allow_single_file = True, doc = "In place of `golden`: a bundle to trust, on the CPU."),
        "accelerator": attr.string(),
        "dispatch_library": attr.string(doc = "A folder on the machine that runs the test."),
        "tolerance": attr.string(),
        "latency": attr.string(),
        "_tool": attr.label(default = Label("//bazel:regression_test"), executable = True, cfg = "target"),
    },
)
