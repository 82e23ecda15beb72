workspace(name = "litert_executor")

load("//bazel:workspace.bzl", "litert_executor_python", "offline_stand_ins")

offline_stand_ins()

litert_executor_python()
