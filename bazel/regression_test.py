"""The regression suite under Bazel."""

from litert_executor.regression.as_absltest import main

main()
