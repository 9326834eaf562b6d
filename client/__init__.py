"""Slotline's Python client. It imports no torch.

with Client("127.0.0.1:50051") as client:
    print(client.generate("The sky is", max_new_tokens=16).text)
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._clients import AsyncClient, AsyncStream, Client, Stream
    from ._launch import launch

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream", "launch"]


def __getattr__(name: str) -> object:
    # The command line lives in this package, and `--help` should not wait for grpc to load.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _clients, _launch

    return getattr(_launch if name == "launch" else _clients, name)
