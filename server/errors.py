"""The one error that every layer may raise while the server starts."""


class StartupError(Exception):
    """The server cannot start. The message gives the cause and the remedy, and is shown with no traceback."""
