"""The LoRA adapters in --lora-dir: finds one by its name, and reads it again when its files change."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary, ref

from ..errors import BadAdapterError, CallError, Code, quote
from ..models.memory import Adapter

_LISTING_SECONDS = 1.0
Version = tuple[object, ...]


class AdapterFolder:
    """The folder may be on a slow network, so only threads of its own touch it."""

    def __init__(self, folder: Path, read: Callable[[Path], Adapter], kept: int) -> None:
        """It keeps so many adapters on the host, beside those that requests hold."""
        self._folder = folder
        self._read = read
        self._loaded: WeakValueDictionary[Version, Adapter] = WeakValueDictionary()
        self._recent: deque[Adapter] = deque(maxlen=kept)
        # Apart, so that no request for a loaded adapter waits for another to be read.
        self._looking, self._reading = (
            ThreadPoolExecutor(2, "adapter-files"),
            ThreadPoolExecutor(1, "adapters"),
        )
        self.names = self._list()
        threading.Thread(target=_keep_listing, args=(ref(self),), name="adapter-names", daemon=True).start()

    async def get(self, name: str) -> Adapter | None:
        loop = asyncio.get_running_loop()
        if (version := await loop.run_in_executor(self._looking, self._version, name)) is None:
            return None
        try:
            adapter = self._loaded.get(version) or await loop.run_in_executor(
                self._reading, self._load, name, version
            )
        except BadAdapterError as error:
            raise CallError(
                Code.FAILED_PRECONDITION, f"is {quote(name)}, an adapter that {error}", "model"
            ) from None
        if adapter in self._recent:
            self._recent.remove(adapter)
        self._recent.append(adapter)
        return adapter

    def _list(self) -> list[str]:
        """Kubernetes keeps its own folders in a volume, under names that start with a dot."""
        with os.scandir(self._folder) as entries:
            return sorted(e.name for e in entries if e.is_dir() and e.name.isprintable() and e.name[0] != ".")

    def _version(self, name: str) -> Version | None:
        """None, if there is no such adapter. The name is a caller's, and only a listed one becomes a path."""
        with suppress(OSError):
            if name not in self.names:
                self.names = self._list()
            if name in self.names:
                with os.scandir(self._folder / name) as entries:
                    stats = {
                        e.name: e.stat() for e in entries if e.name.startswith("adapter_") and e.is_file()
                    }
                return name, *sorted((key, s.st_ino, s.st_size, s.st_ctime_ns) for key, s in stats.items())
        return None

    def _load(self, name: str, version: Version) -> Adapter:
        if (adapter := self._loaded.get(version)) is None:  # or an earlier request has just read it
            adapter = self._read(self._folder / name)
            if self._version(name) != version:
                raise BadAdapterError("is being written: try again")
            self._loaded[version] = adapter
        return adapter


def _keep_listing(weak: "ref[AdapterFolder]") -> None:
    while folder := weak():
        with suppress(OSError):
            folder.names = folder._list()
        del folder
        time.sleep(_LISTING_SECONDS)
