"""Brings a tensor-parallel server's ranks together: its own children, or the processes of torchrun."""

import hashlib
import socket
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from ..checkpoints import sharding
from ..checkpoints.checkpoint import Checkpoint
from ..engine.runner import hardware
from ..errors import StartupError
from ..parallel import torchrun
from ..parallel.followers import Followers
from ..parallel.group import JOIN_SECONDS, Ranks
from .settings import Settings

OnLoss = Callable[[str], None]  # is called from any thread, perhaps more than once

_LOOPBACK = "127.0.0.1"


def lead(settings: Settings, checkpoint: Checkpoint, on_loss: OnLoss) -> Ranks:
    if placement := torchrun.placement():
        return join_torchrun(settings, checkpoint, placement, on_loss)
    count = settings.engine.tensor_parallel
    sharding.check_count(checkpoint.spec, count)
    hardware.choose_device(settings.engine.device, count - 1)  # the last rank's, before any is started
    # The system picks the port, so that two servers never clash.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    followers = Followers(f"{__package__}.follower", count - 1, (settings, port), on_loss)
    return _join(store, 0, 0, settings, checkpoint, followers.lose)


def join_parent(settings: Settings, checkpoint: Checkpoint, rank: int, port: int, on_loss: OnLoss) -> Ranks:
    return _join(dist.TCPStore(_LOOPBACK, port), rank, rank, settings, checkpoint, on_loss)


def join_torchrun(
    settings: Settings, checkpoint: Checkpoint, placement: torchrun.Placement, on_loss: OnLoss
) -> Ranks:
    sharding.check_count(checkpoint.spec, placement.processes)
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    store = dist.PrefixStore(f"slotline/{placement.restarts}", store)  # the store outlives a restart
    return _join(store, placement.rank, placement.local_rank, settings, checkpoint, on_loss)


def _join(
    store: dist.Store, rank: int, local_rank: int, settings: Settings, checkpoint: Checkpoint, on_loss: OnLoss
) -> Ranks:
    options, spec = settings.engine, checkpoint.spec
    device = hardware.choose_device(options.device, local_rank)
    ranks = Ranks(store, rank, options.tensor_parallel, device, on_loss)
    # Ranks that differ in these would hang, or sum what does not belong together.
    dtype = checkpoint.dtype(options.dtype, device)
    shared = (spec, dtype, {name: value for name, value in vars(options).items() if name != "device"})
    digests = ranks.exchange("compare settings", hashlib.sha256(repr(shared).encode()).hexdigest())
    if odd := [str(other) for other, digest in enumerate(digests) if digest != digests[0]]:
        raise StartupError(
            f"Rank {', '.join(odd)} has another model, dtype or flags than rank 0. Give every rank the same "
            "command line, and --dtype if their processors differ."
        )
    return ranks
