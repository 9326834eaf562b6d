"""Failures as the command line reports them: one line, with no traceback."""

from typing import Any

NO_SERVER = "slotline-client has no server: uninstall it, and install slotline in its place"


class CommandError(Exception):
    """The command cannot go on. The message gives the cause and, where there is one, the remedy."""


def describe(error: Any, target: str) -> str:
    """Explains a grpc.RpcError, blocking or asyncio."""
    code, details = error.code().name, " ".join((error.details() or "").split())
    if code == "UNAVAILABLE" and details.startswith("failed to connect"):
        cause = details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").removeprefix("UNAVAILABLE: ")
        return f"cannot reach {target}: is `slotline serve` running there, with matching TLS? ({cause})"
    return f"{target} gave {code}: {details}"
