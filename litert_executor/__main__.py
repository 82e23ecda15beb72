"""`python -m litert_executor` is the `litert-executor` command."""

import sys

from litert_executor.cli.main import main

sys.exit(main())
