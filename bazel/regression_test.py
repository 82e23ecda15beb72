"""The regression suite under Bazel."""

from litert_executor.check.as_absltest import main

main()
