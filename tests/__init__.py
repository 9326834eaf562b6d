import os
from pathlib import Path

# Without a GPU the Triton kernels run in its interpreter, which must be chosen before anything imports it.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")
