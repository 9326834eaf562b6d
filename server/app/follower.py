"""Runs a rank other than the first as the whole process. It has no sockets for callers, and no scheduler."""

import gc
import logging
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from ..children import connect_to_parent
from ..errors import StartupError
from ..parallel import torchrun
from ..telemetry import logs
from .failures import explained
from .library_defaults import set_library_defaults
from .settings import Settings

log = logging.getLogger("slotline.follower")


def follow(settings: Settings, rank: int, parent_port: int = 0) -> NoReturn:
    """Without a parent's port, it was started by torchrun."""
    logs.configure(settings.log_format, prefix=f"Rank {rank}: ")
    logs.show_tracebacks(False)
    set_library_defaults(os.environ)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the leader needs this rank to drain
        signal.signal(number, signal.SIG_IGN)
    try:
        with explained():
            from ..checkpoints.checkpoint import Checkpoint
            from ..engine.startup import build_follower
            from . import joining

            checkpoint = Checkpoint.open(settings.model, settings.revision, settings.engine.images)
            if not parent_port and (placement := torchrun.placement()):
                ranks = joining.join_torchrun(settings, checkpoint, placement, _give_up)
            else:
                ranks = joining.join_parent(settings, checkpoint, rank, parent_port, _give_up)
            follower = build_follower(checkpoint, settings.engine, ranks)
        if not parent_port and not settings.engine.random_weights:  # Its machine may have no leader.
            checkpoint.files.mark_whole()
        logs.show_tracebacks(True)
        gc.freeze()
        follower.follow()
    except StartupError as error:
        log.exception("Cannot start. %s", error)
    except Exception:
        log.exception("Cannot go on")
    _exit()


def _give_up(reason: str) -> None:
    log.error("Cannot go on: %s", reason)
    _exit()


def _exit() -> NoReturn:
    logs.drain()
    os._exit(1)


def _exit_with(parent: Connection) -> None:
    """Also before the ranks have met, when there is no heartbeat yet."""
    parent.poll(None)  # It sends nothing more, so this is its end.
    os._exit(1)


if __name__ == "__main__":
    leader = connect_to_parent()
    own_rank, (parent_settings, port) = leader.recv()
    threading.Thread(target=_exit_with, args=(leader,), daemon=True).start()
    follow(parent_settings, own_rank, port)
