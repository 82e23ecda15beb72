"""Runs pytest under Bazel."""

import os
import sys

import pytest

sys.exit(pytest.main([*sys.argv[1:], "-p", "no:cacheprovider", "--junitxml", os.environ["XML_OUTPUT_FILE"]]))
