"""The command line as `slotline.client.launch` runs it: the server stops when its standard input closes."""

import os
import signal
import threading

from .cli import main


def _stop_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, name="parent", daemon=True).start()
    main()
