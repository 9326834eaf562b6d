"""The environment that torch's CPU libraries start in."""

import subprocess
import sys

from slotline.server.app.library_defaults import set_library_defaults


def test_an_operators_values_stand():
    environment = {"LRU_CACHE_CAPACITY": "7", "OMP_WAIT_POLICY": "ACTIVE"}
    set_library_defaults(environment)
    assert environment["LRU_CACHE_CAPACITY"] == "7"
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY" in environment
    assert "GOMP_SPINCOUNT" not in environment  # which would override the policy


def test_no_rank_loads_torch_or_grpc_before_they_are_set():
    modules = ", ".join(f"slotline.server.{name}" for name in ("cli", "app.process", "app.follower"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert not {{'torch', 'grpc'}} & set(sys.modules)"],
        check=True,
    )
