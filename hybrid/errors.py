"""The one exception that bad input raises."""


class HybridError(Exception):
    """A problem that the user can fix. The message names the file or value, the cause and the fix."""
