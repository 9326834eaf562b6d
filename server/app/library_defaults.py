"""Settings for gRPC's core and torch's CPU libraries, which read them from the environment as they load."""

from collections.abc import MutableMapping

_SPINS = 10_000  # about 0.2 ms, which outlasts the gaps between a step's parallel operations
_COMPILED_PRODUCTS = 128  # a step needs about ten
_LOOPBACK = "localhost,127.0.0.1,::1"


def set_library_defaults(environment: MutableMapping[str, str]) -> None:
    """Call it before torch or grpc is imported. An operator's own values stand."""
    # By default an OpenMP thread spins for milliseconds while it waits for another. When a second server
    # wants the cores too, that other thread is often not running, and every operation takes a whole spin.
    if "OMP_WAIT_POLICY" not in environment:
        environment.setdefault("GOMP_SPINCOUNT", str(_SPINS))
    # oneDNN compiles a product for each shape, and it and torch each keep 1,024 of about half a MiB.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        environment.setdefault(name, str(_COMPILED_PRODUCTS))
    # gRPC's core writes straight to standard error, where a full pipe would stop it, and at a caller's will.
    environment.setdefault("GRPC_VERBOSITY", "NONE")
    # A proxy that is set for the hub cannot reach a collector on this machine.
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    if exempt != "*" and any(
        name.lower() in ("http_proxy", "https_proxy", "grpc_proxy") for name in environment
    ):
        environment["no_proxy"] = f"{exempt},{_LOOPBACK}" if exempt else _LOOPBACK
