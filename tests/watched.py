"""A server in a process of its own, whose memory a test can cap and measure. It needs Linux and glibc.

    with serve_watched(folder, limits={"UNREAD_SECONDS": 1}) as server:
        server.memory().live_mib

Run as a program, this file is `slotline` with a probe in it. Without arguments, it is that server's relay.
"""

import ctypes
import gc
import json
import os
import re
import resource
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

KEY = "a-key"
AUTHORIZED = (("authorization", f"Bearer {KEY}"),)
_SETTINGS = "WATCHED_SERVER"
_MODULE = "tests.watched"


class Memory(NamedTuple):
    uncollected_mib: float  # allocated and not freed, by malloc and by Python
    live_mib: float  # the same, after a collection. Unlike resident memory, it ignores what allocators keep.
    resident_mib: float  # after malloc has given back what it can
    counted_bytes: int  # in the server's ledger


class Watched:
    """A ServerProcess, with more methods. They add up the server's own process and its relay."""

    def __init__(self, server):
        self._server = server
        own = psutil.Process(server.process.pid)
        (relay,) = (child for child in own.children() if _MODULE in child.cmdline())
        self.processes = own, relay

    def __getattr__(self, name):
        return getattr(self._server, name)

    def memory(self):
        return Memory(*map(sum, zip(*map(self._probe, self.processes), strict=True)))

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def cap_memory(self, mib):
        """From now on, an allocation fails if it would take this much more than its process has."""
        for process in self.processes:
            size = int((_status(process, "VmData") + mib) * 2**20)
            process.rlimit(resource.RLIMIT_DATA, (size, size))

    @contextmanager
    def peak(self):
        """Gives an object whose `mib` is how far resident memory rose during the block."""
        result, before = SimpleNamespace(), self.memory().resident_mib
        for process in self.processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        yield result
        result.mib = sum(_status(process, "VmHWM") for process in self.processes) - before

    def _probe(self, process):
        from tests.serving import wait_until

        with self._log_file.open(errors="replace") as log:
            log.seek(0, os.SEEK_END)
            process.send_signal(signal.SIGUSR1)
            pieces = []
            wait_until(lambda: pieces.append(log.read()) or "end of probe" in "".join(pieces), "the probe")
        text = "".join(pieces)
        python = [
            int(n.replace(",", "")) for n in re.findall(r"bytes in allocated blocks += +([\d,]+)", text)
        ]
        malloc = map(int, re.findall(r"malloc holds (\d+)", text))
        before, after = ((a + b) / 2**20 for a, b in zip(python, malloc, strict=True))
        counted = int(re.search(r"ledger holds (-?\d+)", text)[1])
        return Memory(before, after, _status(process, "VmRSS"), counted)


def _status(process, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


@contextmanager
def serve_watched(model, *flags, limits=None, files=None, leak=0, env=None):
    """It serves both ports, and wants KEY.

    `limits` replaces constants of limits.py, `files` is its `ulimit -n`, and each call leaks `leak` bytes.
    """
    from tests.serving import serve_process

    env = {_SETTINGS: json.dumps([limits or {}, files, leak])} | (env or {})
    with tempfile.NamedTemporaryFile("w") as keys:
        print(KEY, file=keys, flush=True)
        flags = ("--http", "127.0.0.1:0", "--api-key-file", keys.name, *flags)
        with serve_process(model, *flags, env=env, entry=("-P", __file__)) as server:
            yield Watched(server)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j")
    )


def _server():
    from slotline.server import cli, limits
    from slotline.server.generation.ledger import Hold, Ledger
    from slotline.server.rpc.relay import calls

    calls._PROGRAM = _MODULE
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    changes, files, leak = json.loads(os.environ[_SETTINGS])
    for name, value in changes.items():
        assert hasattr(limits, name), name
        setattr(limits, name, value)
    if files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

    ledgers, leaked, new_ledger, new_hold = [], [], Ledger.__init__, Hold.__init__
    Ledger.__init__ = lambda self: ledgers.append(self) or new_ledger(self)
    if leak:
        Hold.__init__ = lambda self, ledger: leaked.append(os.urandom(leak)) or new_hold(self, ledger)
    _add_probe(ledgers)
    cli.main()


def _relay():
    from slotline.server.rpc.relay import program

    _add_probe([])
    program.main()


def _add_probe(ledgers):
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _Mallinfo

    def report():
        sys._debugmallocstats()
        info = libc.mallinfo2()
        os.write(2, b"malloc holds %d\n" % (info.used + info.mapped))

    def probe(*_):
        report()
        gc.collect()
        report()
        libc.malloc_trim(0)
        counted = sum(ledger.request_bytes + ledger.answer_bytes for ledger in ledgers)
        os.write(2, b"ledger holds %d\nend of probe\n" % counted)

    signal.signal(signal.SIGUSR1, probe)


if __name__ == "__main__":
    _server() if sys.argv[1:] else _relay()
