class UnsupportedError(ValueError):
    """A set-up that is refused at start-up. The message names the cause and the remedy."""


class CommandError(RuntimeError):
    """Ends a command with this message and no traceback."""
