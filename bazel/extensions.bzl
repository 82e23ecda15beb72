"""What a MODULE.bazel file needs to choose another Python. docs/bazel.md describes it."""

load(":workspace.bzl", "python_repository")

def _python_impl(ctx):
    given = [tag.path for module in ctx.modules if module.is_root for tag in module.tags.interpreter]
    if len(given) > 1:
        fail("Give python.interpreter once.")
    python_repository(name = "litert_executor_python", interpreter = "".join(given))

python = module_extension(
    _python_impl,
    tag_classes = {"interpreter": tag_class(attrs = {"path": attr.string(mandatory = True)})},
)
