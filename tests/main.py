"""Runs pytest under Bazel."""

import os
import sys

import pytest

# Bazel sets this for every Python that a test starts. An app's own folder would then be missing from its path.
os.environ.pop("PYTHONSAFEPATH", None)

sys.exit(pytest.main([*sys.argv[1:], "-p", "no:cacheprovider", "--junitxml", os.environ["XML_OUTPUT_FILE"]]))
