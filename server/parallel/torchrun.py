"""What torchrun tells a process that it has started. Imports no torch."""

import os
from typing import NamedTuple


class Placement(NamedTuple):
    rank: int
    local_rank: int  # among those on this machine
    processes: int
    restarts: int


def placement() -> Placement | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
    return Placement(*(int(os.environ[name]) for name in names))
