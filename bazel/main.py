"""The command under Bazel. A script inside the package would put the package's own modules on the path."""

import sys

from litert_executor.cli.main import main

sys.exit(main())
