"""The one exception type that users see."""


class Error(Exception):
    """Something that the caller can put right. The message names the cause and the fix."""
