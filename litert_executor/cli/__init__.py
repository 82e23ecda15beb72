"""The `litert-executor` command. Text goes to stdout; progress and figures go to stderr."""
