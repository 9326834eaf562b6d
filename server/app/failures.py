"""Turns whatever stopped a start into its real cause and a remedy."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import StartupError, summarize

# Libraries report these under many types, and often only in words, so the code nearest to a failure takes
# them for a fault in the file that it was reading.
_NO_MEMORY = re.compile(
    r"^MemoryError|can(not|'t) allocate memory|bad_alloc|failed to map segment|can't start new thread",
    re.IGNORECASE | re.MULTILINE,
)
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_MEMORY_LIMITS = {"ulimit -d": resource.RLIMIT_DATA, "ulimit -v": resource.RLIMIT_AS}


@contextmanager
def explained() -> Iterator[None]:
    """Lets no exception out but StartupError."""
    try:
        yield
    except Exception as error:
        if shortage := _shortage(error):
            raise StartupError(shortage) from error
        if isinstance(error, StartupError):
            raise
        raise StartupError(
            f"{summarize(error)}\nIf that is a library's fault, install the versions in constraints.txt. "
            "PYTHONDEVMODE=1 logs the whole traceback."
        ) from error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _shortage(error: Exception) -> str | None:
    words = "\n".join(f"{type(cause).__name__}: {cause}" for cause in _chain(error))
    if _NO_MEMORY.search(words):
        limits = [
            f"Raise `{name}`, which is {limit >> 10} KiB. "
            for name, kind in _MEMORY_LIMITS.items()
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
        ]
        return (
            f"Not enough memory. {''.join(limits) or 'Free some, or raise the limit of its container. '}"
            "A smaller model, --dtype bfloat16 or fewer --kv-slots need less."
        )
    if os.strerror(errno.EMFILE) in words:
        return "Too many open files. Raise `ulimit -n`."
    if any(phrase in words for phrase in _NO_SPACE) and "HF_HOME" not in words:  # A download names its own.
        return "The disk is full. Make room, or move TMPDIR and the caches of compiled kernels to another."
    return None
